"""What the rest of the code asks of a tokenizer, ours or an imported model's."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

SPACE = "\u2581"  # as SentencePiece writes it
MERGE_BONUS = 0.01  # by which a new piece of a unigram model outscores its parts


class Ragged:
    """Many sentences' ids in one array. N counts sentences, and T their tokens."""

    def __init__(self, token_T: np.ndarray, length_N: np.ndarray) -> None:
        self.token_T = token_T
        self.length_N = length_N
        self.start_N = length_N.cumsum() - length_N

    @classmethod
    def of(cls, sentences: "Sequence[Sequence[int]] | Self") -> Self:
        if isinstance(sentences, Ragged):
            return sentences
        token_T = np.fromiter(itertools.chain.from_iterable(sentences), np.int32)
        return cls(token_T, np.fromiter(map(len, sentences), np.int64))

    def __len__(self) -> int:
        return len(self.length_N)

    def __iter__(self) -> Iterator[list[int]]:
        tokens = self.token_T.tolist()
        spans = zip(self.start_N.tolist(), self.length_N.tolist(), strict=True)
        return (tokens[start : start + length] for start, length in spans)

    def take(self, index_K: np.ndarray) -> "Ragged":
        """The sentences at these indices, in this order."""
        length_K = self.length_N[index_K]
        shift_K = self.start_N[index_K] - (length_K.cumsum() - length_K)
        place_T = np.repeat(shift_K, length_K) + np.arange(length_K.sum())
        return Ragged(self.token_T[place_T], length_K)

    def framed(self, prefix: Sequence[int], *suffix: int) -> "Ragged":
        """Puts `prefix` before each sentence, and `suffix` after it."""
        length_N = self.length_N + len(prefix) + len(suffix)
        framed = Ragged(np.empty(length_N.sum(), np.int32), length_N)
        for i, token in enumerate(prefix):
            framed.token_T[framed.start_N + i] = token
        for i, token in enumerate(suffix, len(prefix)):
            framed.token_T[framed.start_N + self.length_N + i] = token
        shift_N = framed.start_N + len(prefix) - self.start_N
        place_T = np.repeat(shift_N, self.length_N) + np.arange(len(self.token_T))
        framed.token_T[place_T] = self.token_T
        return framed

    def cut(self, longest: int) -> "Ragged":
        """Cuts each sentence into parts of at most `longest` tokens."""
        parts_N = -(-self.length_N // longest)
        length_K = np.full(parts_N.sum(), longest)
        length_K[parts_N.cumsum() - 1] = self.length_N - (parts_N - 1) * longest
        return Ragged(self.token_T, length_K)


class Tokenizer(Protocol):
    """The tokenizer of one side. No input text can produce the id of a special token."""

    size: int
    digest: str

    def ragged(self, sentences: Sequence[str]) -> Ragged:
        """The ids of each sentence, with nothing around them."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def piece(self, number: int) -> str: ...

    def cleaned(self, text: str) -> str:
        """The text as the tokenizer's normalizer leaves it, without spaces around it."""

    def byte_ids(self) -> list[int]:
        """The ids that stand for a character without a piece: bytes, or the unknown piece."""

    def textless(self) -> list[int]:
        """The ids that stand for no text."""


class NewPiece(NamedTuple):
    """A piece to add: a single character, or the merge of two `parts`."""

    text: str
    parts: tuple[str, ...] = ()
