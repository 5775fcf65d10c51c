"""What a run records about its sources: which text they held, and what was left out."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

from gshard_moe.config import Direction, Source
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.files.lines import NOT_UNICODE
from gshard_moe.data.formats.readers import OpenSource, SkippedRows
from gshard_moe.errors import UserError
from gshard_moe.storage.cache import json_digest

EXAMPLES = 3  # lines shown for each kind of fault

# If the bad rows exceed both limits, the format or the encoding is wrong.
_MOST_SKIPPED_SHARE, _MOST_SKIPPED = 0.01, 10


class Described(Protocol):
    """What is known of a bitext, also once its text is out of reach."""

    @property
    def direction(self) -> Direction: ...
    @property
    def tag(self) -> str | None: ...
    @property
    def source(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def digests(self) -> Sequence[str]: ...


class SourceReport(NamedTuple):
    name: str
    bad_row_count: int
    first_bad_rows: list[dict[str, Any]]
    languages: list[str]
    left_out: dict[str, str]  # with the reasons
    is_guessed: bool  # whether `xx` chose the languages

    @classmethod
    def of(cls, name: str, text: OpenSource, bitexts: Sequence[Bitext], is_guessed: bool) -> Self:
        languages = {language for bitext in bitexts for language in bitext.direction} - {""}
        left_out = {k: v for k, v in sorted(text.left_out.items()) if k not in languages}
        count = sum(rows.number for rows in text.skipped.values())
        first = list(itertools.islice(bad_rows(text.skipped.values()), EXAMPLES))
        return cls(name, count, first, sorted(languages), left_out, is_guessed)

    def note(self) -> str | None:
        """Tells the user which languages `xx` picked, if it picked any."""
        if not self.is_guessed or not self.languages:
            return None
        left_out = f"; left out {with_reasons(self.left_out)}" if self.left_out else ""
        return f"{self.name}: took {', '.join(self.languages)} as languages{left_out}."


def bad_rows(skipped: Iterable[SkippedRows]) -> Iterator[dict[str, Any]]:
    return (row for rows in skipped for row in rows.read())


def require_few_skipped(name: str, skipped: Collection[SkippedRows]) -> None:
    count, total = sum(rows.number for rows in skipped), sum(rows.rows for rows in skipped)
    if count > max(_MOST_SKIPPED, _MOST_SKIPPED_SHARE * total):
        first = next(bad_rows(skipped))
        setting = "encoding" if first["reason"] == NOT_UNICODE else "format and columns"
        raise UserError(
            f"{count:,} of the {total:,} rows of {name} are bad, and `bad_rows: skip` allows "
            f"{_MOST_SKIPPED_SHARE:.0%}. For one, {first['file']}, line {first['line']} "
            f"{first['reason']}. Check the source's {setting}."
        )


def with_reasons(left_out: Mapping[str, str]) -> str:
    return ", ".join(f"{name} ({reason})" for name, reason in sorted(left_out.items()))


def source_records(
    split: str, sources: Sequence[Source], bitexts: Iterable[Described]
) -> list[dict[str, Any]]:
    """A record for each source that has text. Its digest depends on the text, not the paths."""
    by_source: dict[int, list[Described]] = {}
    for bitext in bitexts:
        by_source.setdefault(bitext.source, []).append(bitext)
    return [
        {
            "split": split,
            "source": str(sources[i]),
            "lines": sum(bitext.size for bitext in own),
            "digest": json_digest(sorted([bitext.direction, bitext.digests] for bitext in own)),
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
