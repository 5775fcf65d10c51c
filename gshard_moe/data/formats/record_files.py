"""Files that hold both sides of each pair. The extension names the format."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from gshard_moe.config import Direction, Source
from gshard_moe.data.files import archives
from gshard_moe.data.files.download import local_copy
from gshard_moe.data.files.lines import file_stamp
from gshard_moe.data.files.patterns import both_orders, fill, has_placeholder, matching, pairs_found
from gshard_moe.data.formats import objects, tables, tmx  # noqa: F401  # they register their readers
from gshard_moe.data.formats.columns import Hints, Record
from gshard_moe.data.formats.readers import READERS, SourceFile
from gshard_moe.data.formats.records import RecordReader
from gshard_moe.data.languages import spelled
from gshard_moe.errors import UserError

_ALIASES = {"tab": "tsv", "json": "jsonl", "ndjson": "jsonl"}


class RecordFiles:
    """One file, shards named with `*`, or a file for each `{pair}`."""

    encoding: str | None = None
    has_exact_names = False

    def __init__(
        self, source: Source, checksums: Mapping[str, str], named: Collection[str]
    ) -> None:
        if source.references:
            raise UserError(f"{source}: further references go with line-aligned text only.")
        self.source, self.checksums, self.named = source, checksums, sorted(named)
        self.pattern = str(source)

    def languages(self) -> set[str]:
        if has_placeholder(self.pattern):
            return set(itertools.chain.from_iterable(pairs_found(self.pattern)))
        reader = self._reader(self.pattern, None)
        if not reader:
            raise UserError(f"No file {self.pattern}.")
        return reader.languages()

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[Path]]:
        if not has_placeholder(self.pattern):
            reader = self._reader(self.pattern, None)
            return reader.files(directions) if reader else {}
        found: dict[Direction, list[Path]] = {}
        for direction in directions:
            if reader := self._reader_of(direction):
                found |= reader.files([direction])
                if direction not in found:
                    name = fill(self.pattern, direction)
                    raise UserError(
                        f"{name} has no text for {direction}: {reader.why_not(direction)}."
                    )
        return found

    def why_not(self, direction: Direction) -> str:
        reader = self._reader_of(direction)
        return reader.why_not(direction) if reader else f"no file {fill(self.pattern, direction)}"

    def _reader_of(self, direction: Direction) -> RecordReader | None:
        pairs = both_orders(self.pattern, direction, self.checksums)
        return next(filter(None, (self._reader(fill(self.pattern, p), p) for p in pairs)), None)

    def _reader(self, name: str, pair: Direction | None) -> RecordReader | None:
        names = [name] if "*" not in name or Path(name).exists() else matching(name.split("*"))
        paths = [path for name in names if (path := local_copy(name, self.checksums))]
        if not paths:
            return None
        columns = self.source.columns
        if not isinstance(columns, dict):
            columns = {language: i for i, language in enumerate(columns, 1) if language}
        if pair:
            columns = {fill(language, pair): column for language, column in columns.items()}
        hints = Hints(columns, self.named)
        formats = {path: self.source.format or _format(path) for path in paths}
        versions = [READERS.version(name) for name in sorted(set(formats.values()))]
        settings = self.source.format, self.source.options, self.source.encoding, hints
        key = [list(map(file_stamp, paths)), settings, versions]
        return RecordReader(name, key, functools.partial(self._records, formats, hints))

    def _records(self, formats: Mapping[Path, str], hints: Hints) -> Iterator[Record]:
        for path, name in formats.items():
            file = SourceFile(path, self.source.encoding, hints)
            for record in READERS.call(name, file, options=self.source.options):
                if not _is_record(record):
                    raise UserError(
                        f"The reader '{name}' gave {repr(record)[:80]} for {path}. A record is a "
                        "dict of texts, as in {'de': 'Hallo', 'en': 'Hello'}."
                    )
                yield {spelled(language): text for language, text in record.items()}


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(text, str) for text in value.values())


def has_record_format(name: str) -> bool:
    return _extension(name) in READERS


def _extension(name: str) -> str:
    stem, dot, found = name.lower().rpartition(".")
    if dot + found in archives.SUFFIXES:
        found = stem.rpartition(".")[2]
    return _ALIASES.get(found, found)


def _format(path: Path) -> str:
    name = _extension(path.name)
    if name not in READERS and path.suffix.lower() == ".zip":
        name = _extension(archives.only_member(path))
    if name not in READERS:
        raise UserError(
            f"Cannot tell the format of {path}. For line-aligned text write a pattern such as "
            f"corpus/train.{{lang}}; otherwise set the source's format to one of "
            f"{', '.join(READERS.names())}, as in {{path: FILE, format: tsv}}. "
            "A --plugin can add a format."
        )
    return name
