"""Finding the texts in a row of named columns, for tables, JSON, Parquet and TFDS alike."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from gshard_moe.data.languages import is_language, spelled
from gshard_moe.errors import UserError

Record = Mapping[str, str]

_SIDES = ("(source|src)", "(target|tgt|trg)")
_LANGUAGE, _TEXT = "lang(uage)?(code|id)?", "(string|sentence|text|segment)?"


class Hints(NamedTuple):
    """What the config says about a source."""

    columns: Mapping[str, str | int]  # for each language, a column's name or its number from 1
    languages: Collection[str]  # named in directions; these count even if CLDR lacks them


def find_columns(
    names: Sequence[str], sample: Sequence[Sequence[Any]], hints: Hints
) -> Callable[[Sequence[Any]], Record] | None:
    """A function from a row to its record, if these names say where the languages are."""
    if hints.columns:
        folded = [name.strip().casefold() for name in names]
        places = {
            spelled(language): column - 1 if isinstance(column, int) else _index(folded, column)
            for language, column in hints.columns.items()
        }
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
    tags = [
        (spelled(name), i)
        for i, name in enumerate(names)
        if (is_language(name) or spelled(name) in named) and not _is_row_number(name, i, sample)
    ]
    if len(dict(tags)) < len(tags) > 2:
        raise UserError(f"Two of the columns {', '.join(names)} have one language. {how_to_name()}")
    return _by_language(dict(tags)) if len(dict(tags)) > 1 else None


def how_to_name(names: Sequence[str] = ()) -> str:
    example = f"{{de: '{names[0]}', en: '{names[1]}'}}" if len(names) > 1 else "[de, en]"
    return f"Set the source's columns, as in {{path: FILE, columns: {example}}}."


class ObjectReader:
    """Turns objects into records. The texts may be in a nested object, such as `translation`."""

    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self._known: dict[tuple[str, ...], Callable[[Sequence[Any]], Record] | None] = {}

    def __call__(self, row: Mapping[str, Any]) -> Record:
        for part in *(value for value in row.values() if isinstance(value, dict)), row:
            if part.keys() >= {"language", "translation"} and not isinstance(part["language"], str):
                pairs = zip(part["language"], part["translation"], strict=True)
                return {spelled(_text(language)): _text(text) for language, text in pairs}
            names, values = tuple(part), list(part.values())
            if names not in self._known and len(self._known) < 100_000:
                self._known[names] = find_columns(names, [values], self._hints)
            if read := self._known.get(names):
                return read(values)
        if any(self._known.values()):
            return {}  # a row that lacks a language
        raise UserError(f"No languages among the keys {', '.join(row)}. {how_to_name(list(row))}")


def _index(names: list[str], column: str) -> int:
    return names.index(name) if (name := column.strip().casefold()) in names else -1


def _by_language(places: Mapping[str, int]) -> Callable[[Sequence[Any]], Record]:
    if len(places) == 2:
        (a, x), (b, y) = places.items()
        return lambda row: {a: _text(row[x]), b: _text(row[y])}
    # In a table of many languages, a gap means that nobody translated the row into that one.
    return lambda row: {tag: text for tag, i in places.items() if (text := _text(row[i]))}


def _is_row_number(name: str, i: int, sample: Sequence[Sequence[Any]]) -> bool:
    """`id` and `no` may also be Indonesian and Norwegian."""
    values = [str(row[i]) for row in sample if i < len(row) and row[i] not in ("", None)]
    return name.strip().lower() in ("id", "no", "nr") and all(
        re.fullmatch(r"\S*\d\S*", v) for v in values
    )


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        raise UserError(f"{str(value)[:60]} is not a text.")
    return value.decode() if isinstance(value, bytes) else "" if value is None else str(value)
