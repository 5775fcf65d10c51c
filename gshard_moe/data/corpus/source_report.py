"""What a run records about its sources: which text they held, and what was left out."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from gshard_moe.config import Source
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.files.lines import NOT_UNICODE, SkippedRows
from gshard_moe.data.formats.readers import OpenSource
from gshard_moe.errors import UserError
from gshard_moe.storage.cache import json_digest

# If the bad rows exceed both limits, the format or the encoding is wrong.
_MOST_SKIPPED_SHARE, _MOST_SKIPPED = 0.01, 10


class SourceReport(NamedTuple):
    name: str
    skipped: tuple[SkippedRows, ...]
    languages: list[str]
    left_out: dict[str, str]  # with the reasons
    is_guessed: bool  # whether `xx` chose the languages

    @classmethod
    def of(cls, name: str, text: OpenSource, bitexts: Sequence[Bitext], is_guessed: bool) -> Self:
        languages = {language for bitext in bitexts for language in bitext.direction} - {""}
        left_out = {k: v for k, v in sorted(text.left_out.items()) if k not in languages}
        return cls(name, tuple(sorted(text.skipped)), sorted(languages), left_out, is_guessed)

    @property
    def bad_row_count(self) -> int:
        return sum(rows.number for rows in self.skipped)

    def bad_rows(self) -> Iterator[dict[str, Any]]:
        return (row for rows in self.skipped for row in rows.read())

    def note(self) -> str | None:
        """Tells the user which languages `xx` picked, if it picked any."""
        if not self.is_guessed or not self.languages:
            return None
        left_out = f"; left out {with_reasons(self.left_out)}" if self.left_out else ""
        return f"{self.name}: took {', '.join(self.languages)} as languages{left_out}."


def require_few_skipped(name: str, skipped: Collection[SkippedRows]) -> None:
    count, total = sum(rows.number for rows in skipped), sum(rows.rows for rows in skipped)
    if count > max(_MOST_SKIPPED, _MOST_SKIPPED_SHARE * total):
        first = next(row for rows in sorted(skipped) for row in rows.read())
        setting = "encoding" if first["reason"] == NOT_UNICODE else "format and columns"
        raise UserError(
            f"{count:,} of the {total:,} rows of {name} are bad, and `bad_rows: skip` allows "
            f"{_MOST_SKIPPED_SHARE:.0%}. For one, {first['file']}, line {first['line']} "
            f"{first['reason']}. Check the source's {setting}."
        )


def with_reasons(left_out: Mapping[str, str]) -> str:
    return ", ".join(f"{name} ({reason})" for name, reason in sorted(left_out.items()))


def source_records(
    split: str, sources: Sequence[Source], bitexts: Iterable[Bitext]
) -> list[dict[str, Any]]:
    """A record for each source that has text. Its digest depends on the text, not the paths."""
    by_source: dict[int, list[Bitext]] = {}
    for bitext in bitexts:
        by_source.setdefault(bitext.source, []).append(bitext)
    return [
        {
            "split": split,
            "source": str(sources[i]),
            "lines": sum(bitext.size for bitext in own),
            "digest": text_digest(own),
        }
        for i, own in by_source.items()
    ]


def file_records(bitexts: Iterable[Bitext]) -> list[dict[str, Any]]:
    """A record for each file. For clean UTF-8 lines, its digest is what `sha256sum` prints."""
    return [
        {
            "direction": str(bitext.direction),
            "side": "reference" if i else "source",
            "file": text.place(0)["file"],
            "lines": text.lines,
            "digest": text.digest,
        }
        for bitext in bitexts
        for i, text in enumerate(bitext.files)
        if i or bitext.direction.source
    ]


def text_digest(bitexts: Iterable[Bitext]) -> str:
    texts = sorted([bitext.direction, [text.digest for text in bitext.files]] for bitext in bitexts)
    return json_digest(texts)
