"""Finding the texts in a row of named columns, for tables, JSON, Parquet and TFDS alike."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from gshard_moe.data.languages import is_language, own_name, spelled
from gshard_moe.errors import UserError

Record = Mapping[str, str]

SAMPLE_ROWS = 50

_AMBIGUOUS = ("id", "no", "nr")  # Indonesian, Norwegian and Ndebele, or a row's number
_NESTED = ("translation", "translations")
_SIDES = ("(source|src)", "(target|tgt|trg)")
_LANGUAGE, _TEXT = "lang(uage)?(code|id)?", "(string|sentence|text|segment)?"


class Hints(NamedTuple):
    """What the config says about a source."""

    columns: Mapping[str, str | int]  # for each language, a column's name or its number from 1
    languages: Collection[str]  # named in directions; these count even if CLDR lacks them

    @property
    def by_number(self) -> bool:
        return bool(self.columns) and all(isinstance(c, int) for c in self.columns.values())


def find_columns(
    names: Sequence[str], sample: Sequence[Sequence[Any]], hints: Hints
) -> Callable[[Sequence[Any]], Record] | None:
    """A function from a row to its record, if these names say where the languages are."""
    if hints.columns:
        tags, folded = [spelled(name) for name in names], [n.strip().casefold() for n in names]
        places = {
            spelled(language): column - 1 if isinstance(column, int) else _index(folded, column)
            for language, column in hints.columns.items()
        }
        if hints.by_number and places.keys() <= set(tags):  # a file's own names are surer
            places = {tag: tags.index(tag) for tag in places}
        return _by_language(places) if all(0 <= i < len(names) for i in places.values()) else None

    plain = [re.sub(r"[\W_]", "", name).casefold() for name in names]
    a, x, b, y = found = [
        next((i for i, name in enumerate(plain) if re.fullmatch(side + kind, name)), -1)
        for side in _SIDES
        for kind in (_LANGUAGE, _TEXT)
    ]
    if min(found) >= 0:
        return lambda row: {
            spelled(_text(row[a])): _text(row[x]),
            spelled(_text(row[b])): _text(row[y]),
        }

    named = set(map(spelled, hints.languages))
    columns = [
        (spelled(n), i) for i, n in enumerate(names) if is_language(n) or spelled(n) in named
    ]
    columns = [
        (tag, i)
        for tag, i in columns
        if tag in named
        or not _is_identifier(tag, [row[i] for row in sample if i < len(row)], len(columns))
    ]
    if len(dict(columns)) < len(columns) > 2:
        raise UserError(f"Two of the columns {', '.join(names)} have one language. {how_to_name()}")
    return _by_language(dict(columns)) if len(dict(columns)) > 1 else None


def is_header(row: Sequence[str], hints: Hints) -> bool:
    """Whether a row is plainly no text, in a table whose columns are given by number."""
    labels = {own_name(language) for language in hints.columns}
    return (
        sum(
            spelled(cell) in map(spelled, hints.columns)
            or cell.strip().casefold() in labels
            or bool(re.fullmatch(rf"({'|'.join(_SIDES)})[ _]?{_TEXT}", cell.strip().casefold()))
            for cell in row
        )
        > 1
    )


def how_to_name(names: Sequence[str] = ()) -> str:
    example = f"{{de: '{names[0]}', en: '{names[1]}'}}" if len(names) > 1 else "[de, en]"
    return f"Set the source's columns, as in {{path: FILE, columns: {example}}}."


class ObjectReader:
    """Turns objects into records. The texts may be in a nested `translation` object."""

    def __init__(self, hints: Hints, sample: Sequence[Mapping[str, Any]]) -> None:
        """`sample` has the first rows."""
        self._hints, self._sample = hints, sample
        self._known: dict[tuple[str, ...], Callable[[Sequence[Any]], Record] | None] = {}
        if hints.by_number and sample:  # the order of keys may change from row to row
            _, first = self._parts(sample[0])[0]
            if not set(map(spelled, hints.columns)) <= set(map(spelled, first)):
                raise UserError(f"Its columns have no order. {how_to_name(list(first))}")
        for row in sample:
            self._read(row)

    def __call__(self, row: Mapping[str, Any]) -> Record:
        if (record := self._read(row)) is None and not any(self._known.values()):
            raise UserError(
                f"No languages among the keys {', '.join(row)}. {how_to_name(list(row))}"
            )
        return record or {}

    def _read(self, row: Mapping[str, Any]) -> Record | None:
        for key, part in self._parts(row):
            if part.keys() >= {"language", "translation"} and not isinstance(part["language"], str):
                pairs = zip(part["language"], part["translation"], strict=True)
                return {spelled(_text(language)): _text(text) for language, text in pairs}
            if (shape := (key, *part)) not in self._known and len(self._known) < 100_000:
                hints = self._hints._replace(
                    languages=[*self._hints.languages, *(_AMBIGUOUS if key else ())]
                )
                if hints.by_number:
                    own = {
                        name: name for name in part if spelled(name) in map(spelled, hints.columns)
                    }
                    hints = hints._replace(columns=own if len(own) > 1 else {"": ""})
                sample = [[other.get(name) for name in part] for other in (part, *self._sample)]
                self._known[shape] = find_columns(list(part), sample, hints)
            if read := self._known.get(shape):
                return read(list(part.values()))
        return None

    @staticmethod
    def _parts(row: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
        nested = [(key, row[key]) for key in _NESTED if isinstance(row.get(key), dict)]
        return nested or [("", row)]


def _index(names: list[str], column: str) -> int:
    return names.index(name) if (name := column.strip().casefold()) in names else -1


def _by_language(places: Mapping[str, int]) -> Callable[[Sequence[Any]], Record]:
    return lambda row: {tag: _text(row[i]) for tag, i in places.items()}


def _is_identifier(tag: str, sample: Sequence[Any], candidates: int) -> bool:
    """Sentences have spaces. Without a third column, only digits rule out a list of words."""
    values = [str(value).strip() for value in sample if value not in ("", None)]
    pattern = r"\S+" if candidates > 2 else r"\S*\d\S*"
    return tag in _AMBIGUOUS and all(re.fullmatch(pattern, value) for value in values)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        raise UserError(f"{str(value)[:60]} is not a text.")
    return value.decode() if isinstance(value, bytes) else "" if value is None else str(value)
