"""The training text, and the proportions in which training draws from it."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from gshard_moe.config import DataConfig, Direction
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.source_report import Described, SourceReport
from gshard_moe.data.files.staging import NOTES, Piece, restage
from gshard_moe.data.files.text_file import Excerpt, read_excerpts
from gshard_moe.data.formats.readers import SkippedRows
from gshard_moe.data.workers import Workspace
from gshard_moe.errors import UserError
from gshard_moe.text.normalization import normalize_each

Text = TypeVar("Text", bound=Described)

_STAIRS = 32  # in which the temperature goes from one point of its schedule to the next
_BLOCKS_IN_TASK = 4
_MANY_PAIRS = 2_000_000  # fewer are sampled before workers would have started


@dataclasses.dataclass(frozen=True)
class Mixture(Generic[Text]):
    """The training bitexts of a config, as text or as prepared rows."""

    config: DataConfig
    bitexts: Sequence[Text]
    sources: Sequence[SourceReport]

    def __iter__(self) -> Iterator[Text]:
        return iter(self.bitexts)

    @property
    def translates(self) -> bool:
        """False for the text of a language model."""
        return bool(self.bitexts[0].direction.source)

    @property
    def sizes(self) -> dict[Direction, int]:
        """The number of pairs in each direction."""
        sizes: collections.Counter[Direction] = collections.Counter()
        for bitext in self:
            sizes[bitext.direction] += bitext.size
        return dict(sizes)

    @property
    def tags(self) -> list[str]:
        return sorted({bitext.tag for bitext in self if bitext.tag})

    def phases(self, steps: int) -> list[int]:
        """The first step of each stretch of a run in which the shares stay the same."""
        firsts = {1}
        for source in self.config.train:
            firsts |= {source.first_step or 1, (source.last_step or 0) + 1}
        for (start, _), (end, _) in itertools.pairwise(self.config.temperatures):
            firsts |= {start + (end - start) * (i + 1) // _STAIRS for i in range(_STAIRS)}
        return sorted(step for step in firsts if 1 <= step <= max(steps, 1))

    def shares(self, pairs: Sequence[int], step: int | None = None) -> list[float]:
        """Each bitext's share of the pairs at a step, if the bitexts hold this many `pairs`.

        A direction's share is proportional to its weighted size to the power 1/T, and is divided
        among its sources by their weighted sizes. Without a step, all count, at the last T.
        """
        steps, values = zip(*self.config.temperatures, strict=True)
        temperature = float(np.interp(step or steps[-1], steps, values))
        sources = [self.config.train[bitext.source] for bitext in self]
        sizes = [
            source.weight * count * (step is None or source.is_used_at(step))
            for source, count in zip(sources, pairs, strict=True)
        ]
        totals: dict[Direction, float] = collections.defaultdict(float)
        for bitext, size in zip(self, sizes, strict=True):
            totals[bitext.direction] += size
        if not (largest := max(totals.values())):
            raise UserError(
                f"No source of data.train has text at step {step}. Change a first_step or a "
                "last_step, or end the run earlier."
            )

        def share(bitext: Text, size: float) -> float:
            total = totals[bitext.direction]
            return size and (total / largest) ** (1 / temperature) * size / total

        shares = list(map(share, self, sizes))
        whole = sum(shares)
        return [part / whole for part in shares]


@dataclasses.dataclass(frozen=True)
class Corpus(Mixture[Bitext]):
    """The training text. It is found once, so later stages never open the sources again."""

    skipped: Sequence[SkippedRows]
    space: Workspace

    def quotas(self, most: int) -> list[int]:
        """How many of `most` pairs each bitext gives, if they are drawn as training draws them."""
        counts = [bitext.size for bitext in self]
        total = min(sum(counts), most)
        return [max(1, round(total * share)) for share in self.shares(counts)]

    def sample(self, sides: Sequence[int], most: int) -> list[str]:
        """About `most` sentences, in which small languages get their share."""
        quotas = self.quotas(most // len(sides))

        def tasks() -> Iterator[Sequence[Excerpt]]:
            for bitext, quota in zip(self, quotas, strict=True):
                for side in sides:
                    own = bitext.files[side].picked(bitext.spread(quota))
                    for first in range(0, len(own), _BLOCKS_IN_TASK):
                        yield own[first : first + _BLOCKS_IN_TASK]

        restage(self.space, self._pieces(sides))
        is_heavy = sum(self.sizes.values()) > _MANY_PAIRS
        lines = itertools.chain.from_iterable(self.space.map(read_excerpts, tasks(), is_heavy))
        by_side = ([list(itertools.islice(lines, quota)) for _ in sides] for quota in quotas)
        return [text for own in by_side for pair in zip(*own, strict=True) for text in pair]

    def characters(self, sides: Sequence[int]) -> set[str]:
        """All that these sides have, as training reads them."""
        task = functools.partial(_characters, self.config.normalize)
        is_heavy = sum(self.sizes.values()) > _MANY_PAIRS
        return {one for own in self.space.map(task, self._pieces(sides), is_heavy) for one in own}

    def _pieces(self, sides: Sequence[int]) -> list[Piece]:
        return [piece for bitext in self for side in sides for piece in bitext.files[side].pieces]


def _characters(normalizes: bool, piece: Piece) -> list[str]:
    def collect() -> list[str]:
        found: set[str] = set()
        for lines, _ in piece.read():
            found.update("".join(normalize_each(lines) if normalizes else lines))
        return sorted(found)

    return piece.store.remembered(NOTES, ["characters", piece.digest, normalizes], collect)
