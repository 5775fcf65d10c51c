"""Files that hold both sides of each pair. The extension names the format."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gshard_moe.config import DataConfig, Direction, Source
from gshard_moe.data.files import archives
from gshard_moe.data.files.archives import File
from gshard_moe.data.files.download import missing
from gshard_moe.data.files.lines import Skip
from gshard_moe.data.files.patterns import (
    both_orders,
    files_named,
    fill,
    has_placeholder,
    values_found,
)
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.data.formats import json_parquet, tables, xml_files  # noqa: F401
from gshard_moe.data.formats.columns import Hints, Record
from gshard_moe.data.formats.readers import READERS, OpenSource, Reading, SourceFile
from gshard_moe.data.formats.records import RecordReader
from gshard_moe.errors import UserError

_ALIASES = {"tab": "tsv", "ndjson": "jsonl", "xlf": "xliff"}


class RecordFiles(OpenSource):
    """One file, shards named with `*`, or a file for each `{pair}`."""

    def __init__(self, source: Source, config: DataConfig) -> None:
        if source.references:
            raise UserError(f"{source}: further references go with line-aligned text only.")
        super().__init__()
        self.source, self.config = source, config
        self.pattern = str(source)

    def languages(self) -> set[str]:
        if has_placeholder(self.pattern):
            pairs, sources, targets = (
                values_found(self.pattern, name, self.config.checksums)
                for name in ("pair", "src", "tgt")
            )
            found = {language for pair in pairs for language in re.split("-(?=[a-z])", pair)}
            return found | self._languages_among(sources | targets)
        if not self._whole:
            raise UserError(f"No file {missing(self.pattern)}.")
        return self._whole.languages()

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[TextFile]]:
        if not has_placeholder(self.pattern):
            return self._files(self._whole, directions) if self._whole else {}
        found: dict[Direction, list[TextFile]] = {}
        for direction in directions:
            if reader := self._reader_of(direction):
                found |= self._files(reader, [direction])
                if direction not in found:
                    name = fill(self.pattern, direction)
                    raise UserError(
                        f"{name} has no text for {direction}: {reader.why_not(direction)}."
                    )
        return found

    def why_not(self, direction: Direction) -> str:
        reader = self._reader_of(direction) if has_placeholder(self.pattern) else self._whole
        name = fill(self.pattern, direction)
        return reader.why_not(direction) if reader else f"no file {missing(name)}"

    def _files(
        self, reader: RecordReader, directions: Sequence[Direction]
    ) -> dict[Direction, list[TextFile]]:
        found = reader.files(directions)
        self.skipped |= reader.skipped
        self.left_out |= reader.left_out
        return found

    @functools.cached_property
    def _whole(self) -> RecordReader | None:
        return self._reader(self.pattern, None)

    def _reader_of(self, direction: Direction) -> RecordReader | None:
        pairs = both_orders(self.pattern, direction, self.config.checksums)
        return next(filter(None, (self._reader(fill(self.pattern, p), p) for p in pairs)), None)

    def _reader(self, name: str, pair: Direction | None) -> RecordReader | None:
        source = self.source
        if not (files := files_named(name, self.config.checksums)):
            return None
        columns = source.columns
        if not isinstance(columns, dict):
            columns = {language: i for i, language in enumerate(columns, 1) if language}
        if pair:
            columns = {fill(language, pair): column for language, column in columns.items()}
        hints = Hints(columns, sorted(self.config.named_languages))
        formats = {file: source.format or _format(file) for file in files}
        versions = [READERS.version(name) for name in sorted(set(formats.values()))]
        options = [self._options(name) for name in formats.values()]
        settings = source.format, options, source.encoding, hints
        key = [[(file.name, file.stamp) for file in files], settings, versions]
        parts = functools.partial(self._parts, formats, hints)
        return RecordReader(name, key, parts, self.config.directions, source.bad_rows == "skip")

    def _parts(
        self, formats: Mapping[File, str], hints: Hints, skip: Skip | None
    ) -> Iterator[tuple[Reading, Iterable[Record]]]:
        for file, name in formats.items():
            file.checked_start()
            reading = SourceFile(file, self.source.encoding, hints, skip)
            yield reading, READERS.call(name, reading, options=self._options(name))

    def _options(self, format: str) -> dict[str, Any]:
        # Runs from before text was normalised read TMX without its codes, and must resume so.
        drops_codes = not self.config.normalize and format in ("tmx", "xml")
        return ({"inline_codes": False} if drops_codes else {}) | dict(self.source.options)


def has_record_format(name: str) -> bool:
    return _extension(name) in READERS


def _extension(name: str) -> str:
    stem, dot, found = name.lower().rpartition(".")
    if dot + found in archives.SUFFIXES:
        found = stem.rpartition(".")[2]
    return _ALIASES.get(found, found)


def _format(file: File) -> str:
    name = _extension(file.member or file.path.name)
    if name not in READERS:
        file.checked_start()
        name = _extension(file.inner_name())
    if name not in READERS:
        raise UserError(
            f"Cannot tell the format of {file.name}. For line-aligned text or SGM write a pattern "
            f"such as corpus/train.{{lang}}; otherwise set the source's format to one of "
            f"{', '.join(READERS.names())}, as in {{path: FILE, format: tsv}}. "
            "A --plugin can add a format."
        )
    return name
