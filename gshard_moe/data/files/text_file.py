"""One side of a corpus: its sentences, what they look like, and where each came from."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gshard_moe.data.files.contents import Contents
from gshard_moe.data.files.staging import MOST_SAMPLED, Piece
from gshard_moe.storage.cache import json_digest

_SAMPLED_PIECES = 16


class Excerpt(NamedTuple):
    """Some lines of one block. It is small enough to send to a worker."""

    piece: Piece
    block: int
    which: slice | np.ndarray

    def read(self) -> list[str]:
        """Decodes only these lines."""
        text = self.piece.text(self.block)
        end_N = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
        start_K, end_K = np.append(0, end_N[:-1] + 1)[self.which], end_N[self.which]
        if isinstance(self.which, slice):
            return text[start_K[0] : end_K[-1]].decode().split("\n")
        return [text[a:b].decode() for a, b in zip(start_K.tolist(), end_K.tolist(), strict=True)]

    def places(self) -> Iterator[dict[str, Any]]:
        return map(self.piece.located, self.piece.places(self.block)[self.which])


def read_excerpts(excerpts: Sequence[Excerpt]) -> list[str]:
    return list(itertools.chain.from_iterable(excerpt.read() for excerpt in excerpts))


@dataclasses.dataclass(frozen=True, eq=False)
class TextFile:
    """The lines of a file, or of several that a `*` names. Their number and digest are known."""

    name: str
    parts: Sequence[Sequence[Piece]]  # the pieces of each file
    is_column: bool = False  # of a table or the like, and not a file of its own
    advice: str = ""  # the remedy to show if the text turns out not to be sentences
    has_inline_markup: bool = False  # so that any tags belong to the sentences

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        return list(itertools.chain.from_iterable(self.parts))

    @property
    def lines(self) -> int:
        return self._starts[-1]

    @functools.cached_property
    def digest(self) -> str:
        """Of the text, so that it outlives moves and, in one piece, compression and encodings."""
        digests = [piece.digest for piece in self.pieces]
        return digests[0] if len(digests) == 1 else json_digest(digests)

    @property
    def contents(self) -> Contents:
        return max((piece.contents for piece in self.pieces), key=lambda own: own.sampled)

    def numbered_pieces(self) -> list[tuple[int, Piece]]:
        """Each with the index of its first line."""
        firsts = itertools.accumulate((piece.lines for piece in self.pieces), initial=0)
        return list(zip(firsts, self.pieces, strict=False))

    def each_file(self) -> list[Self]:
        return [dataclasses.replace(self, parts=[part]) for part in self.parts]

    def with_pieces(self, replaced: Callable[[Piece], Piece]) -> Self:
        return dataclasses.replace(self, parts=[list(map(replaced, part)) for part in self.parts])

    def blocks(self) -> Iterator[list[str]]:
        return (lines for piece in self.pieces for lines, _ in piece.read())

    def read(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.blocks())

    def between(self, start: int, stop: int) -> list[Excerpt]:
        starts = self._starts
        return [
            Excerpt(*self._blocks[i], slice(max(start - starts[i], 0), stop - starts[i]))
            for i in range(self._block_of(start), self._block_of(stop - 1) + 1)
        ]

    def picked(self, index_K: np.ndarray) -> list[Excerpt]:
        """The lines at these indices, which are sorted and may repeat."""
        groups = np.split(index_K, index_K.searchsorted(self._starts[1:-1]))
        return [
            Excerpt(*block, own_K - start)
            for block, start, own_K in zip(self._blocks, self._starts, groups, strict=False)
            if len(own_K)
        ]

    def at(self, index_K: np.ndarray) -> list[str]:
        return read_excerpts(self.picked(index_K))

    def place(self, index: int) -> dict[str, Any]:
        """The user's file and line that hold the text at `index`."""
        return next(self.between(index, index + 1)[0].places())

    @functools.cached_property
    def sample(self) -> dict[int, str]:
        """The start of a few hundred non-empty lines, evenly spread, by their index."""
        available = sum(piece.contents.sampled for piece in self.pieces)
        stride = max(min(len(self.pieces) // _SAMPLED_PIECES, available // MOST_SAMPLED), 1)
        chosen = self.numbered_pieces()[::stride]
        found = [(first + i, text) for first, own in chosen for i, text in own.sample().items()]
        return dict(found[:: math.ceil(len(found) / MOST_SAMPLED) or 1])

    def _block_of(self, index: int) -> int:
        return bisect.bisect_right(self._starts, index) - 1

    @functools.cached_property
    def _blocks(self) -> list[tuple[Piece, int]]:
        return [(piece, i) for piece in self.pieces for i in range(len(piece.blocks))]

    @functools.cached_property
    def _starts(self) -> list[int]:
        """The first line of each block, and then the number of lines."""
        return list(itertools.accumulate((own.blocks[i] for own, i in self._blocks), initial=0))
