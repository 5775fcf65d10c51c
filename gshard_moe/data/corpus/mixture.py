"""The training text, and the proportions in which training draws from it."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from gshard_moe.config import Direction
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.source_report import SourceReport


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The training bitexts. It is found once, so later stages never open the sources again."""

    bitexts: tuple[Bitext, ...]
    temperature: float
    sources: tuple[SourceReport, ...] = ()
    normalizes: bool = True  # `data.normalize`, for a vocabulary that is built from it

    def __iter__(self) -> Iterator[Bitext]:
        return iter(self.bitexts)

    @property
    def translates(self) -> bool:
        """False for the text of a language model."""
        return bool(self.bitexts[0].direction.source)

    @property
    def sizes(self) -> dict[Direction, int]:
        """The number of pairs in each direction."""
        sizes: collections.Counter[Direction] = collections.Counter()
        for bitext in self.bitexts:
            sizes[bitext.direction] += bitext.size
        return dict(sizes)

    def shares(self, pairs: Sequence[int]) -> list[float]:
        """Each bitext's share of the sampled pairs, if the bitexts hold this many `pairs`.

        A direction's share is proportional to its weighted size to the power 1/T, and is divided
        among its sources by their weighted sizes.
        """
        sizes = [b.weight * count for b, count in zip(self.bitexts, pairs, strict=True)]
        totals: dict[Direction, float] = collections.defaultdict(float)
        for bitext, size in zip(self.bitexts, sizes, strict=True):
            totals[bitext.direction] += size
        largest = max(totals.values())

        def share(bitext: Bitext, size: float) -> float:
            if not size:
                return 0
            total = totals[bitext.direction]
            return (total / largest) ** (1 / self.temperature) * size / total

        shares = list(map(share, self.bitexts, sizes))
        whole = sum(shares) or 1
        return [part / whole for part in shares]
