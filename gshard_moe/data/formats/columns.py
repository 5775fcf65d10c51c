"""Finding the texts in a row of named columns, for tables, JSON, Parquet and TFDS alike."""

import decimal
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from gshard_moe.data.languages import is_language, own_name, spelled
from gshard_moe.errors import UserError

Record = Mapping[str, str | list[str]]  # a list holds several references

SAMPLE_ROWS = 50
AMBIGUOUS_CODES = ("id", "no", "nr")  # Indonesian, Norwegian and Ndebele, or a row's number

# Patterns for names such as `sourceLang` and `tgt_text`.
_SOURCE = "(source|src)"
_TARGET = "(target|tgt|trg)"
_LANGUAGE = "lang(uage)?(code|id)?"
_TEXT = "(string|sentence|text|segment)?"


class Hints(NamedTuple):
    """What the config says about a source."""

    columns: Mapping[str, str | int]  # for each language, a column's name or its number from 1
    languages: Collection[str]  # named in directions; these count even if CLDR lacks them

    @property
    def by_number(self) -> bool:
        return bool(self.columns) and all(isinstance(c, int) for c in self.columns.values())

    @property
    def column_languages(self) -> set[str]:
        return set(map(spelled, self.columns))


class RowReader(NamedTuple):
    read: Callable[[Sequence[Any]], Record]
    used: Collection[int]  # the places of the columns that it reads


class NoText(ValueError):
    """A value, such as a list, that stands where a text should."""


def find_columns(
    names: Sequence[str], sample: Sequence[Sequence[Any]], hints: Hints
) -> RowReader | None:
    """How to make a record of a row, if these names say where the languages are."""
    if hints.columns:
        return _as_configured(names, hints)
    return _with_language_columns(names) or _named_for_languages(names, sample, hints)


def is_header(row: Sequence[str], hints: Hints) -> bool:
    """Whether a row is clearly a header, in a table whose columns are given by number."""
    own_names = set(map(own_name, hints.columns))

    def is_label(cell: str) -> bool:
        name = cell.strip().casefold()
        names_a_side = re.fullmatch(f"({_SOURCE}|{_TARGET})[ _]?{_TEXT}", name)
        return bool(names_a_side) or name in own_names or spelled(cell) in hints.column_languages

    return sum(map(is_label, row)) > 1


def how_to_name(names: Sequence[str] = ()) -> str:
    """The remedy for a file whose languages were not found."""
    example = f"{{de: '{names[0]}', en: '{names[1]}'}}" if len(names) > 1 else "[de, en]"
    return f"Set the source's columns, as in {{path: FILE, columns: {example}}}."


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        raise NoText(f"has {str(value)[:60]} in place of a text")
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, decimal.Decimal):  # from a JSON list; JSON Lines gives a float
        value = float(value)
    is_missing = value is None or value != value  # pandas writes NaN
    return "" if is_missing else str(value)


def _as_configured(names: Sequence[str], hints: Hints) -> RowReader | None:
    tags = [spelled(name) for name in names]
    if hints.by_number and hints.column_languages <= set(tags):  # a file's own names are surer
        return _by_place({tag: tags.index(tag) for tag in map(spelled, hints.columns)})
    places = {}
    for language, column in hints.columns.items():
        place = _place_of(column, names)
        if place is None:
            return None
        places[spelled(language)] = place
    return _by_place(places)


def _place_of(column: str | int, names: Sequence[str]) -> int | None:
    if isinstance(column, int):
        return column - 1 if column <= len(names) else None
    folded = [name.strip().casefold() for name in names]
    wanted = column.strip().casefold()
    return folded.index(wanted) if wanted in folded else None


def _with_language_columns(names: Sequence[str]) -> RowReader | None:
    """Reads rows that name their own languages, as in `sourceLang` beside `sourceString`."""
    plain = [re.sub(r"[\W_]", "", name).casefold() for name in names]

    def first(pattern: str) -> int | None:
        return next((i for i, name in enumerate(plain) if re.fullmatch(pattern, name)), None)

    sides = []
    for side in _SOURCE, _TARGET:
        language, text = first(side + _LANGUAGE), first(side + _TEXT)
        if language is None or text is None:
            return None
        sides.append((language, text))

    def read(row: Sequence[Any]) -> Record:
        return {spelled(as_text(row[language])): as_text(row[text]) for language, text in sides}

    return RowReader(read, [place for side in sides for place in side])


def _named_for_languages(
    names: Sequence[str], sample: Sequence[Sequence[Any]], hints: Hints
) -> RowReader | None:
    """Reads columns that are named after their languages, such as `de` and `English`."""
    wanted = set(map(spelled, hints.languages))
    candidates = [i for i, name in enumerate(names) if is_language(name) or spelled(name) in wanted]
    columns = []
    for i in candidates:
        tag = spelled(names[i])
        values = [row[i] for row in sample if i < len(row)]
        if tag in wanted or not _is_identifier(tag, values, len(candidates)):
            columns.append((tag, i))
    places = dict(columns)
    if len(columns) > 2 and len(places) < len(columns):
        raise UserError(f"Two of the columns {', '.join(names)} have one language. {how_to_name()}")
    return _by_place(places) if len(places) > 1 else None


def _by_place(places: Mapping[str, int]) -> RowReader:
    items = list(places.items())
    return RowReader(lambda row: {tag: as_text(row[i]) for tag, i in items}, set(places.values()))


def _is_identifier(tag: str, sample: Sequence[Any], candidates: int) -> bool:
    """Whether a column named like `id` or `no` holds identifiers, and not a language.

    Values without spaces are identifiers. If only two columns could be languages, the values must
    also have digits, because the file may be a word list.
    """
    values = [str(value).strip() for value in sample if value not in ("", None)]
    pattern = r"\S+" if candidates > 2 else r"\S*\d\S*"
    return tag in AMBIGUOUS_CODES and all(re.fullmatch(pattern, value) for value in values)
