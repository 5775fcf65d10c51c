"""The form that every source takes in the end: aligned text for one direction."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from gshard_moe.config import Direction
from gshard_moe.data.files.text_file import TextFile


@dataclasses.dataclass(frozen=True)
class Bitext:
    direction: Direction
    files: tuple[TextFile, ...]  # the source, the target, and any further references
    tag: str | None = None
    origin: str = ""  # the user's path, for messages
    source: int = 0  # its place among the sources of its split

    @property
    def size(self) -> int:
        return self.files[0].lines

    @property
    def digests(self) -> list[str]:
        return [file.digest for file in self.files]

    def lines(self) -> Iterator[tuple[str, ...]]:
        return zip(*(file.read() for file in self.files), strict=True)

    def spread(self, count: int) -> np.ndarray:
        """The indices of `count` lines, evenly spread. A bitext with fewer repeats its lines."""
        return -(-np.arange(1, count + 1) * self.size // count) - 1

    def sample(self, count: int) -> Iterator[tuple[str, ...]]:
        return zip(*(file.at(self.spread(count)) for file in self.files), strict=True)
