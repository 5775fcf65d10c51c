"""What a corpus format implements.

Every kind of source is an `OpenSource`. Most formats need only a reader: a registered function that
turns one file into records, each with a text in several languages.
"""

import abc
import codecs
import contextlib
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gshard_moe.config import Direction
from gshard_moe.data.files.archives import File
from gshard_moe.data.files.download import from_bucket
from gshard_moe.data.files.lines import BadRow, Skip, decode_text, raw_lines
from gshard_moe.data.files.patterns import why_no_language
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.data.formats.columns import Hints, Record
from gshard_moe.data.workers import Workspace
from gshard_moe.errors import UserError
from gshard_moe.plugins import Registry
from gshard_moe.storage.buckets import is_in_bucket


class SkippedRows(NamedTuple):
    rows: int  # all that were read, including the skipped ones
    number: int  # of skipped rows
    read: Callable[[], Iterator[dict[str, Any]]]  # the file, line and reason of each


class Unsplittable(Exception):
    """A reader has been given a span of the named file, whose rows turn out not to be lines."""


class OpenSource(abc.ABC):
    """A config's source, opened. For a language model, one file is both sides of a pair."""

    has_exact_names = False  # whether a language must be asked for just as `languages` spells it

    def __init__(self, space: Workspace) -> None:
        self.space = space
        # These two grow as files are listed and read.
        self.skipped: dict[str, SkippedRows] = {}  # by a key, as directions share their rows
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
        """The `words` of file names that are languages. The other files go into `left_out`."""
        reasons = {word: reason for word in words if (reason := why_no_language(word))}
        self.left_out |= {words[word]: reason for word, reason in reasons.items()}
        return words.keys() - reasons.keys()


class Reading:
    """The state of one pass over a file's records: where it is, and what it has skipped."""

    def __init__(self, name: str, skip: Skip | None, unit: str = "line") -> None:
        self.name = name
        self.line = 0  # of the record that is being read
        self.unit = unit
        self.is_lenient = skip is not None
        self.skipped = 0
        self.head_lines = 0  # whose records belong to an earlier span of the file
        self.other_columns: set[str] = set()  # those that are not taken for languages
        self.advice = ""  # the remedy to show if a column turns out not to hold sentences
        self.has_inline_markup = False  # its format tells the texts from the markup around them
        self._skip = skip

    def bad_row(self, fault: str, remedy: str = "") -> None:
        """Raises an error, or with `bad_rows: skip` counts the row.

        `fault` completes a sentence about the row, as in "has no text".
        """
        if not self._skip:
            raise BadRow(f"{self.name}, {self.unit} {self.line} {fault}. {remedy}".rstrip())
        if not self.is_in_head:
            self.skipped += 1
            self._skip(self.name, self.line, fault)

    @property
    def is_in_head(self) -> bool:
        return 0 < self.line <= self.head_lines


class SourceFile(Reading):
    """A file to read, after any download, with what the config says about it."""

    def __init__(self, file: File, encoding: str | None, hints: Hints, skip: Skip | None) -> None:
        super().__init__(file.name, skip)
        self.encoding = encoding
        self.hints = hints
        self.head_lines = file.span.head_lines if file.span else 0
        self._file = file

    @property
    def path(self) -> Path:
        """The path of the file, still compressed, for a library that takes no stream."""
        if self._file.member:
            raise UserError(f"The reader of {self.name} needs a file of its own. Unpack it first.")
        location = self._file.blob.location
        return (is_in_bucket(location) and from_bucket(location)) or Path(location)

    def require_whole(self) -> None:
        if self._file.span:
            raise Unsplittable(self.name)

    def open(self) -> contextlib.AbstractContextManager[io.BufferedReader]:
        """Its bytes, decompressed."""
        return self._file.open()

    def text(self) -> Iterator[str]:
        """Its text, decompressed and decoded, in pieces of any length."""
        return decode_text(self._file.chunks(), self.name, self.encoding, self.is_lenient)

    def lines(self) -> Iterator[str]:
        """Its lines without their ends. Meanwhile `line` is the number of the current one."""
        blocks = raw_lines(self._file.chunks(), self.name, self.encoding, self.is_lenient)
        for self.line, text in enumerate(itertools.chain.from_iterable(blocks), 1):
            yield text.removesuffix("\r")


def use_declared_encoding(file: SourceFile, declaration: re.Pattern[bytes]) -> None:
    """Uses the encoding that the file declares near its start, unless the config names one."""
    with file.open() as stream:
        declared = declaration.search(stream.read(1 << 16))
    if declared and not file.encoding:
        name = file.encoding = declared[1].decode()
        try:
            b"a".decode(codecs.lookup(name).name, "ignore")
        except LookupError:
            raise UserError(f"{file.name} declares the unknown encoding {name}.") from None


# (a `SourceFile`, the source's `options` as keywords) -> a {language: text} for each record
Reader = Callable[..., Iterable[Record]]

# A format that a user has a reader for may be built in later.
READERS: Registry[Reader] = Registry("reader", ours_give_way=True)


def register_reader(name: str) -> Callable[[Reader], Reader]:
    """Decorates a reader, and makes `name` both a source's `format` and a file extension."""
    return READERS.register(name)
