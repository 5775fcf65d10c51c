"""Files that hold both sides of each pair. The extension names the format."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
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
from gshard_moe.data.formats.readers import (
    READERS,
    OpenSource,
    Reader,
    Reading,
    SourceFile,
    Unsplittable,
)
from gshard_moe.data.formats.records import Portion, RecordReader
from gshard_moe.data.workers import Workspace, concurrently
from gshard_moe.errors import UserError
from gshard_moe.storage.buckets import is_in_bucket

_ALIASES = {"tab": "tsv", "ndjson": "jsonl", "xlf": "xliff"}
_BY_LINES = tables.read_tsv, json_parquet.read_json  # may be given a span of a file


class RecordFiles(OpenSource):
    """One file, shards named with `*`, or a file for each `{pair}`."""

    def __init__(self, source: Source, config: DataConfig, space: Workspace) -> None:
        if source.references:
            raise UserError(f"{source}: further references go with line-aligned text only.")
        super().__init__(space)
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
        readers = concurrently(self._reader_of, directions, self.space.is_remote)
        for direction, reader in zip(directions, readers, strict=True):
            if reader:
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
        whole: set[str] = set()
        while True:
            try:
                parts = self._parts(files, hints, whole)
                lenient = source.bad_rows == "skip"
                return RecordReader(name, parts, self.config.directions, self.space, lenient)
            except Unsplittable as error:
                whole.add(error.args[0])

    def _parts(self, files: Sequence[File], hints: Hints, whole: set[str]) -> list[list[Portion]]:
        """The portions of each file. Those that are named in `whole` are not cut."""
        encoding = self.source.encoding

        def portion(reads: Sequence[tuple[File, Reader]], key: Any, share: float = 1) -> Portion:
            own = [file for file, _ in reads]
            key = [key, [(file.name, file.stamp) for file in own], encoding, hints]
            readings = functools.partial(_readings, reads, encoding, hints)
            return Portion(key, readings, share * sum(file.size for file in own), own)

        def portions(file: File) -> list[Portion]:
            read, key = self._reader_for(file)
            if file.name not in whole and read.func in _BY_LINES:
                return [portion([(span, read)], key) for span in file.spans(encoding)]
            is_large = file.size > archives.PIECE_BYTES and file.name.endswith(".parquet")
            if is_large and read.func is json_parquet.read_parquet:
                runs = json_parquet.row_group_runs(file)
                reads = (functools.partial(json_parquet.read_row_groups, run) for run in runs)
                return [
                    portion([(file, own)], [key, i, len(runs)], 1 / len(runs))
                    for i, own in enumerate(reads)
                ]
            return [portion([(file, read)], key)]

        if self.config.join_files:
            readers, keys = zip(*map(self._reader_for, files), strict=True)
            return [[portion(list(zip(files, readers, strict=True)), keys)]]
        return concurrently(portions, files, is_in_bucket(self.pattern))

    def _reader_for(self, file: File) -> tuple[Any, Any]:
        """The reader with its options, and a key that changes when they do."""
        format = self.source.format or _format(file)
        options = self._options(format)
        return READERS.bind(format, 1, options), [format, options, READERS.version(format)]

    def _options(self, format: str) -> dict[str, Any]:
        # Runs from before text was normalised read TMX without its codes, and must resume so.
        drops_codes = not self.config.normalize and format in ("tmx", "xml")
        return ({"inline_codes": False} if drops_codes else {}) | dict(self.source.options)


def _readings(
    reads: Sequence[tuple[File, Reader]], encoding: str | None, hints: Hints, skip: Skip | None
) -> Iterator[tuple[Reading, Iterable[Record]]]:
    for file, read in reads:
        file.checked_start()
        reading = SourceFile(file, encoding, hints, skip)
        yield reading, read(reading)


def has_record_format(name: str) -> bool:
    return _extension(name) in READERS


def _extension(name: str) -> str:
    stem, dot, found = name.lower().rpartition(".")
    if dot + found in archives.SUFFIXES:
        found = stem.rpartition(".")[2]
    return _ALIASES.get(found, found)


def _format(file: File) -> str:
    name = _extension(file.member or file.blob.location.rpartition("/")[2])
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
