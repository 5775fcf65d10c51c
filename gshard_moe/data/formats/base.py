"""What every kind of source can do, once it is open."""

import abc
from collections.abc import Mapping, Sequence

from gshard_moe.config import Direction
from gshard_moe.data.files.bad_rows import SkippedRows
from gshard_moe.data.files.patterns import why_no_language
from gshard_moe.data.files.text import TextFile


class OpenSource(abc.ABC):
    """For a language model's direction, the same file stands on both sides."""

    has_exact_names = False  # whether a language must be asked for just as `languages` spells it

    def __init__(self) -> None:
        # These two grow as files are listed and read.
        self.skipped: set[SkippedRows] = set()
        self.left_out: dict[str, str] = {}  # why a column or file is not taken for a language

    @abc.abstractmethod
    def languages(self) -> set[str]:
        """The codes that `xx` in a direction may stand for."""

    @abc.abstractmethod
    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[TextFile]]:
        """Line-aligned files, for those of `directions` that the source has."""

    @abc.abstractmethod
    def why_not(self, direction: Direction) -> str:
        """Why `files` left out a direction."""

    def _languages_among(self, words: Mapping[str, str]) -> set[str]:
        """`words` are parts of file names, each with its file."""
        reasons = {word: reason for word in words if (reason := why_no_language(word))}
        self.left_out |= {words[word]: reason for word, reason in reasons.items()}
        return words.keys() - reasons.keys()
