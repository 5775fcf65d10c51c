"""The form that every source takes in the end: aligned text files for one direction."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from gshard_moe.config import Direction
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.data.formats.line_aligned import require_equal_lengths


@dataclasses.dataclass(frozen=True)
class Bitext:
    direction: Direction
    files: tuple[TextFile, ...]  # the source, the target, and any further references
    weight: float = 1.0
    tag: str | None = None
    origin: str = ""  # the user's path, for messages; `files` may be copies in the cache
    source: int = 0  # its place among the sources of its split

    def __post_init__(self) -> None:
        require_equal_lengths([f.file.name for f in self.files], [f.lines for f in self.files])

    @property
    def size(self) -> int:
        return self.files[0].lines

    def lines(self) -> Iterator[tuple[str, ...]]:
        return zip(*(file.read() for file in self.files), strict=True)

    def sample(self, count: int) -> Iterator[tuple[str, ...]]:
        """`count` lines, evenly spread. A bitext with fewer repeats its lines."""
        index_K = -(-np.arange(1, count + 1) * self.size // count) - 1
        return zip(*(file.at(index_K) for file in self.files), strict=True)
