"""What the rest of the code asks of a tokenizer, ours or an imported model's."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from gshard_moe.data.tokenizers.ragged import Ragged

SPACE = "\u2581"  # as SentencePiece writes it
MERGE_BONUS = 0.01  # by which a new piece of a unigram model outscores its parts


class Tokenizer(Protocol):
    """For one side. No text gives the id of an end mark, a language or any other special token."""

    size: int
    digest: str

    def ragged(self, sentences: Sequence[str]) -> Ragged:
        """The ids of each sentence, with nothing around them."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def piece(self, number: int) -> str: ...

    def byte_ids(self) -> list[int]:
        """Those that stand in for a character without a piece: bytes, or the unknown piece."""

    def textless(self) -> list[int]:
        """The ids that stand for no text."""


class NewPiece(NamedTuple):
    """A character, or else two pieces joined."""

    text: str
    parts: tuple[str, ...] = ()
