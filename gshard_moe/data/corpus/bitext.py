"""The form that every source takes in the end: aligned text files for one direction."""

import dataclasses
import itertools
from collections.abc import Iterator

from gshard_moe.config import Direction
from gshard_moe.data.files.lines import TextFile
from gshard_moe.errors import UserError


@dataclasses.dataclass(frozen=True)
class Bitext:
    direction: Direction
    files: tuple[TextFile, ...]  # the source, the target, and any further references
    weight: float = 1.0
    tag: str | None = None
    origin: str = ""  # for messages: the files may be in the cache

    def __post_init__(self) -> None:
        source, *targets = self.files
        for target in targets:
            if target.lines != source.lines:
                raise UserError(
                    f"{source.path} has {source.lines} lines but {target.path} has "
                    f"{target.lines}. Line n of one must translate line n of the other."
                )

    @property
    def size(self) -> int:
        return self.files[0].lines

    def lines(self) -> Iterator[tuple[str, ...]]:
        return zip(*(file.read() for file in self.files), strict=True)

    def sample(self, count: int) -> Iterator[tuple[str, ...]]:
        """`count` lines, evenly spread. A bitext with fewer repeats its lines."""
        lines, read = self.lines(), 0
        for k in range(1, count + 1):
            if (wanted := -(-k * self.size // count)) > read:
                line, read = next(itertools.islice(lines, wanted - read - 1, None)), wanted
            yield line
