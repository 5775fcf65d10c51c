"""One side of a corpus: a file of sentences, what they look like, and where each came from."""

import bisect
import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from gshard_moe.data.files.archives import File
from gshard_moe.data.files.lines import INNER_RETURN, INVALID, one_line_each, raw_lines
from gshard_moe.errors import UserError
from gshard_moe.storage.cache import cached

# Figures, dates and the like; and identifiers or addresses, which have no spaces.
_NUMBER = re.compile(r"[\W_]*\d[\W\d_]*|(?=\S*(\d|://))[!-~]+|\d{4}-\d\d-\d\d[ T][\d:.+Z ]+(UTC)?")
_MARKUP = re.compile(
    r"<[/?!]?[A-Za-z][^<>]*>"  # a tag alone
    r"|<(seg|tuv?|s|p|w|li|td|tr|div|source|target|string|trans-unit)\b[^<>]*>.*"
    r'|[\[{]\s*\{?"[^"]+"\s*:.*|"[^"]+"\s*:\s*(".*",?|[\[{])|[\[\]{}],?'  # JSON
)
_LABEL = re.compile(r"(?=.{1,30}$)[\w&/+-]+( [\w&/+-]+){0,2}")
_WORD = re.compile(r"[A-Za-z_-]+")
_CLOSING_MARKS = tuple(".!?\u3002\uff01\uff1f\u0964")

_VERSION = 2
_MOST_SAMPLED, _SAMPLED_CHARACTERS = 900, 400


class Contents(NamedTuple):
    """How many of the sampled lines look like each kind of content. None of them is empty."""

    sampled: int
    distinct: int
    numbers: int
    markup: int
    labels: int  # short, and without a sentence's punctuation
    words: int
    sentences: int  # of five words or more, and with a closing mark
    example: str

    @classmethod
    def of(cls, lines: Sequence[str]) -> Self:
        def count(test: Callable[[str], object]) -> int:
            return sum(map(bool, map(test, lines)))

        return cls(
            sampled=len(lines),
            distinct=len(set(lines)),
            numbers=count(_NUMBER.fullmatch),
            markup=count(_MARKUP.fullmatch),
            labels=count(_LABEL.fullmatch),
            words=count(_WORD.fullmatch),
            sentences=count(lambda line: line.count(" ") >= 4 and not line[-1].isalnum()),
            example=lines[len(lines) // 2][:60] if lines else "",
        )

    @property
    def is_numbers(self) -> bool:
        return self.sampled >= 3 and self.numbers > 0.8 * self.sampled

    @property
    def is_markup(self) -> bool:
        return self.markup > 0.5 * self.sampled

    def is_labels_for(self, other: "Contents") -> bool:
        """Whether these lines look like class labels for `other`, and not translations.

        Translations vary as much as their sources do, and are about as long.
        """
        if self.sampled < 4:
            return False
        variety = min(other.distinct, self.sampled)
        if 10 * self.distinct <= min(variety, 300) and not self.example.endswith(_CLOSING_MARKS):
            return True
        are_few = 2 * self.distinct <= min(variety, 100)
        are_short = self.labels > 0.8 * self.sampled
        are_words = self.words > 0.9 * self.sampled
        return other.sentences > 0.5 * other.sampled and ((are_few and are_short) or are_words)


class Origin(NamedTuple):
    """Where each line came from, for text that was extracted from tables or other files."""

    names: Sequence[str]
    table: Path  # [N,3] of uint32: a record's number, its file's place in `names`, and its line
    advice: str = ""  # the remedy to show if the text turns out not to be sentences
    has_inline_markup: bool = False  # so that any tags belong to the sentences


class Text(NamedTuple):
    """A file that is still to be scanned."""

    file: File
    encoding: str | None = None
    origin: Origin | None = None

    def place(self, index: int) -> dict[str, Any]:
        """The user's file and line that hold the text at `index`."""
        if not self.origin:
            return {"file": self.file.name, "line": index + 1}
        _, name, line = np.fromfile(self.origin.table, np.uint32, 3, offset=12 * index).tolist()
        return {"file": self.origin.names[name], "line": line}


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A scanned file: its number of lines, its digest and a sample are known."""

    file: File
    encoding: str | None
    lines: int
    digest: str  # of the text, so that it outlives moves, compression and encodings
    contents: Contents
    entry: Path  # of the scan, in the cache
    origin: Origin | None = None
    skipped: tuple[int, ...] = ()  # the file's lines that are left out, counted from 0

    @classmethod
    def scan(
        cls,
        file: File,
        encoding: str | None = None,
        origin: Origin | None = None,
        skipped: tuple[int, ...] = (),
    ) -> Self:
        """Reads the whole file, unless the cache knows its path, size and modification time."""
        key = [_VERSION, file.stamp, encoding, skipped]
        entry = cached("scans", key, lambda new: _scan(file, encoding, skipped, new))
        lines, digest, contents = json.loads((entry / "scan.json").read_text())
        return cls(file, encoding, lines, digest, Contents(*contents), entry, origin, skipped)

    def blocks(self) -> Iterator[list[str]]:
        return map(one_line_each, _raw_blocks(self.file, self.encoding, self.skipped))

    def read(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.blocks())

    def at(self, index_K: np.ndarray) -> list[str]:
        """The lines at these indices, which are sorted and may repeat."""
        found: list[str] = []
        start = 0
        for block in _raw_blocks(self.file, self.encoding, self.skipped):
            own_K = index_K[len(found) : index_K.searchsorted(start + len(block))]
            found += one_line_each(map(block.__getitem__, (own_K - start).tolist()))
            start += len(block)
            if len(found) == len(index_K):
                break
        return found

    def sample(self) -> dict[int, str]:
        """The start of a few hundred non-empty lines, evenly spread, by their index."""
        return dict(json.loads((self.entry / "sample.json").read_text()))

    def place(self, index: int) -> dict[str, Any]:
        """The user's file and line for the text at `index`, allowing for skipped lines."""
        skipped = self.skipped
        index += bisect.bisect_right(range(len(skipped)), index, key=lambda i: skipped[i] - i)
        return Text(self.file, self.encoding, self.origin).place(index)


def invalid_lines(text: Text) -> tuple[int, list[int]]:
    """The number of lines, and the indices of those that are not valid Unicode."""
    count, found = 0, []
    for block in raw_lines(text.file.chunks(), text.file.name, text.encoding, lenient=True):
        found += [i for i, line in enumerate(block, count) if INVALID in line]
        count += len(block)
    return count, found


def _raw_blocks(file: File, encoding: str | None, skipped: Sequence[int]) -> Iterator[list[str]]:
    start, unwanted = 0, set(skipped)
    for block in raw_lines(file.chunks(), file.name, encoding, lenient=bool(skipped)):
        yield [s for i, s in enumerate(block, start) if i not in unwanted] if skipped else block
        start += len(block)


def _scan(file: File, encoding: str | None, skipped: Sequence[int], entry: Path) -> None:
    digest, count, returns = hashlib.sha256(), 0, 0
    sample: dict[int, str] = {}
    stride = 1
    for raw in _raw_blocks(file, encoding, skipped):
        if "\r" in (whole := "\n".join(raw)):
            returns += len(INNER_RETURN.findall(whole))
        block = one_line_each(raw)
        digest.update("\n".join([*block, ""]).encode())
        for i in range(-count % stride, len(block), stride):
            if block[i]:
                sample[count + i] = block[i][:_SAMPLED_CHARACTERS]
        count += len(block)
        while len(sample) > _MOST_SAMPLED:
            stride *= 3  # odd, so that both kinds are sampled where two kinds of line alternate
            sample = {i: text for i, text in sample.items() if i % stride == 0}
    if returns >= max(count, 1):
        raise UserError(
            f"{file.name} has {count:,} lines, and {returns:,} carriage returns within them, so "
            "it is unclear where a sentence ends. Save it with one kind of line end."
        )
    found = count, digest.hexdigest(), Contents.of(list(sample.values()))
    (entry / "scan.json").write_text(json.dumps(found))
    (entry / "sample.json").write_text(json.dumps(list(sample.items())))
