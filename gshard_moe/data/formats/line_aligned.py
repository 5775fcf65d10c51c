"""Plain text with a file for each language, named by a pattern such as `train.{pair}.{lang}.gz`.

For translation the files are line-aligned. A language model reads a single file.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gshard_moe.config import Direction, Source
from gshard_moe.data.files.archives import File
from gshard_moe.data.files.download import missing
from gshard_moe.data.files.lines import NOT_UNICODE, SkippedRows, listing_in
from gshard_moe.data.files.patterns import PLACEHOLDER, both_orders, files_named, fill, values_found
from gshard_moe.data.files.text_file import Text, TextFile, invalid_lines
from gshard_moe.data.formats.readers import OpenSource
from gshard_moe.data.formats.record_files import has_record_format
from gshard_moe.data.formats.sgm import as_plain_text
from gshard_moe.errors import UserError
from gshard_moe.storage.cache import cached


class LanguageFiles(OpenSource):
    """A source with a file for each language."""

    has_exact_names = True

    def __init__(self, source: Source, checksums: Mapping[str, str]) -> None:
        super().__init__()
        self.source = source
        self.checksums = checksums

    def languages(self) -> set[str]:
        if not (path := self.source.path):
            return set(self.source.files)
        words = values_found(path, "lang", self.checksums)
        # Where `{pair}` confirms a language, any word will do.
        return set(words) if "{pair}" in path else self._languages_among(words)

    def _name(self, pair: Direction, language: str) -> str:
        path = self.source.path
        return fill(path, pair, language) if path else self.source.files[language]

    def _file(self, name: str) -> File | None:
        files = files_named(name, self.checksums)
        if len(files) > 1:
            raise UserError(
                f"{name} could be {files[0].name} or {files[1].name}. Line-aligned text has one "
                "file for a language, so list each part as a source of its own."
            )
        return files[0] if files else None

    def _scan(self, files: Sequence[File]) -> list[TextFile]:
        lenient = self.source.bad_rows == "skip"
        texts = as_plain_text(files, self.source.encoding, lenient)
        scanned, skipped = scan_aligned(texts, lenient)
        self.skipped |= skipped
        return scanned


class AlignedFiles(LanguageFiles):
    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[TextFile]]:
        return {d: self._scan(found) for d in directions if (found := self._find(d))}

    def why_not(self, direction: Direction) -> str:
        if self.source.path is None:
            return f"its 'files' are in {', '.join(self.source.files)}"
        names = self._names(direction, direction)
        return f"no file {missing(' or '.join(name for name in names if not self._file(name)))}"

    def _names(self, direction: Direction, pair: Direction) -> list[str]:
        sides = [self._name(pair, language) for language in direction]
        return sides + [fill(name, pair, direction.target) for name in self.source.references]

    def _find(self, direction: Direction) -> list[File] | None:
        if self.source.files and not self.source.files.keys() >= set(direction):
            return None
        for pair in both_orders(str(self.source), direction, self.checksums):
            names = self._names(direction, pair)
            files = list(map(self._file, names))
            if all(files):
                return list(filter(None, files))
            # `train.en` alone says nothing about de-en, but `train.de-en.en` lacks its partner.
            per_pair = set(PLACEHOLDER.findall(self.source.path or "")) - {"lang"}
            if self.source.files or all(files[:2]) or (per_pair and any(files)):
                name = missing(names[files.index(None)])
                raise UserError(f"No file {name}, which {direction} needs.")
        return None


def scan_aligned(texts: Sequence[Text], lenient: bool) -> tuple[list[TextFile], set[SkippedRows]]:
    """Scans the files. If `lenient`, a line that is invalid in any is skipped in all."""
    if not lenient:
        return [TextFile.scan(*text) for text in texts], set()
    in_order = sorted(texts, key=lambda text: text.file.name)  # as de-en and en-de share rows
    key = [(text.file.name, text.file.stamp, text.encoding) for text in in_order]
    entry = cached("invalid", key, lambda new: _list_invalid(in_order, new))
    rows, skipped = json.loads((entry / "lines.json").read_text())
    files = [TextFile.scan(*text, tuple(skipped)) for text in texts]
    return files, {SkippedRows(rows, len(skipped), entry)}


def require_equal_lengths(names: Sequence[str], lines: Sequence[int]) -> None:
    for name, count in zip(names, lines, strict=True):
        if count != lines[0]:
            raise UserError(
                f"{names[0]} has {lines[0]} lines but {name} has {count}. "
                "Line n of one must translate line n of the other."
            )


def _list_invalid(texts: Sequence[Text], entry: Path) -> None:
    counts, invalid = zip(*(invalid_lines(text) for text in texts), strict=True)
    if any(invalid):  # otherwise a missing line could pass for a skipped one
        require_equal_lengths([text.file.name for text in texts], counts)
    culprits = {i: text for text, indices in zip(texts, invalid, strict=True) for i in indices}
    with listing_in(entry) as skip:
        for i in sorted(culprits):
            place = culprits[i].place(i)
            skip(place["file"], place["line"], NOT_UNICODE)
    (entry / "lines.json").write_text(json.dumps([counts[0], sorted(culprits)]))


class MonolingualFiles(LanguageFiles):
    def __init__(self, source: Source, checksums: Mapping[str, str]) -> None:
        if source.format or source.options or source.references or has_record_format(str(source)):
            raise UserError(f"A language model reads plain text or TFDS, and {source} is neither.")
        super().__init__(source, checksums)

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[TextFile]]:
        return on_both_sides(self.source, directions, self._find, self._scan)

    def why_not(self, direction: Direction) -> str:
        if self.source.files:
            return f"it has no language '{direction.target}'"
        return f"no file {missing(self._name(direction, direction.target))}"

    def _find(self, direction: Direction) -> File | None:
        if self.source.files and direction.target not in self.source.files:
            return None
        return self._file(self._name(direction, direction.target))


def on_both_sides(
    source: Source,
    directions: Sequence[Direction],
    find: Callable[[Direction], File | None],
    scan: Callable[[list[File]], list[TextFile]],
) -> dict[Direction, list[TextFile]]:
    """Finds and scans each language's file, and uses it as both sides of a bitext."""
    files = {direction: file for direction in directions if (file := find(direction))}
    if len(set(files.values())) < len(files):
        raise UserError(
            f"{source} would stand for several languages. Put {{lang}} in its path, or "
            "give it 'directions'."
        )
    return {direction: scan([file]) * 2 for direction, file in files.items()}
