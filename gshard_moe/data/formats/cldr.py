"""A corpus that needs no download: short phrases composed from the Unicode CLDR, through Babel.

People translated the words and patterns; this code fills them with dates, numbers and names.
"""

import dataclasses
import datetime
import functools
import hashlib
import random
from collections.abc import Callable, Iterator, Sequence

import babel
from babel import Locale, dates, lists, numbers, units

from gshard_moe.config import Direction
from gshard_moe.data.files.lines import Skip
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.data.formats.columns import Record
from gshard_moe.data.formats.readers import OpenSource, Reading
from gshard_moe.data.formats.records import Portion, RecordReader
from gshard_moe.data.workers import Workspace
from gshard_moe.errors import UserError

# From the largest training set to the smallest.
LANGUAGES = (  # noqa: SIM905
    "de fr es ru zh ja pt it ar ko nl pl tr sv cs id vi uk hi el fi hu ro da no he th fa bg ca "
    "sk hr lt sl et lv sr ms bn ta ur sw af is ka hy az kk sq eu"
).split()
_LARGEST, _SMALLEST, _HELD_OUT = 6000, 300, 40
_PHRASES = 9000
_VERSION = 2

_COUNTRIES = ["BR", "CA", "CN", "DE", "EG", "ES", "FR", "IN", "IT", "JP", "MX", "PL"]
_TONGUES = ["ar", "de", "el", "en", "es", "fr", "ja", "ru"]
_CURRENCIES = ["EUR", "USD", "JPY", "CHF", "INR"]
_UNITS = ["length-kilometer", "length-meter", "mass-kilogram", "mass-gram", "volume-liter"]
_DAY = 86_400
_SECONDS = {"minute": 60, "hour": 3600, "day": _DAY, "week": 7 * _DAY, "year": 365 * _DAY}

Phrase = Callable[[Locale], str]


class Cldr(OpenSource):
    def __init__(self, split: str, space: Workspace) -> None:
        if split not in ("train", "dev", "test"):
            raise UserError(f"cldr has no split '{split}'. Choose from: train, dev, test.")
        super().__init__(space)
        self.split = split

    def languages(self) -> set[str]:
        return {"en", *LANGUAGES}

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[TextFile]]:
        found: dict[Direction, list[TextFile]] = {}
        for direction in directions:
            # A language model takes the targets of some pair.
            partner = "de" if direction.target == "en" else "en"
            pair = Direction(direction.source or partner, direction.target)
            if set(pair) <= self.languages():
                source, target = self._reader(pair).files([pair])[pair]
                found[direction] = [source if direction.source else target, target]
        return found

    def why_not(self, direction: Direction) -> str:
        return f"its languages are {', '.join(sorted(self.languages()))}"

    def _reader(self, pair: Direction) -> RecordReader:
        name = f"cldr ({self.split})"
        key = ["cldr", _VERSION, babel.__version__, self.split]
        portion = Portion(key, functools.partial(_readings, name, self.split, pair))
        return RecordReader(name, [[portion]], [str(pair)], self.space)


def _readings(
    name: str, split: str, direction: Direction, skip: Skip | None
) -> Iterator[tuple[Reading, Iterator[Record]]]:
    rarer = max(set(direction) - {"en"}, key=LANGUAGES.index)
    rank = LANGUAGES.index(rarer) / (len(LANGUAGES) - 1)
    size = round(_LARGEST * (_SMALLEST / _LARGEST) ** rank)
    phrases = _phrases()[split]
    locales = {language: Locale(language) for language in direction}
    if split == "train":
        chosen = random.Random(rarer).sample(phrases, size)
    else:
        drawn = random.Random(rarer).sample(phrases, 2 * _HELD_OUT)
        chosen = [p for p in drawn if not _is_ambiguous(p, locales[rarer])][:_HELD_OUT]
    records: Iterator[Record] = ({tag: own(x) for tag, x in locales.items()} for own in chosen)
    yield Reading(name, skip), records


@functools.cache
def _phrases() -> dict[str, list[Phrase]]:
    """The phrases of each split. Hashing the English keeps held-out ones out of all training."""
    rng, english = random.Random(0), Locale("en")
    distinct: dict[str, Phrase] = {}
    while len(distinct) < _PHRASES:
        phrase = rng.choice([_date, _relative_time, _measure, _money, _names])(rng)
        distinct[phrase(english)] = phrase
    splits: dict[str, list[Phrase]] = {"train": [], "dev": [], "test": []}
    for text, phrase in distinct.items():
        bucket = hashlib.sha256(text.encode()).digest()[0] % 16
        splits[{0: "dev", 1: "test"}.get(bucket, "train")].append(phrase)
    return splits


def _date(rng: random.Random) -> Phrase:
    day = datetime.date(1950, 1, 1) + datetime.timedelta(rng.randrange(36_500))
    style = rng.choice(["long", "full"])
    return lambda locale: dates.format_date(day, style, locale)


def _relative_time(rng: random.Random) -> Phrase:
    unit = rng.choice(list(_SECONDS))
    seconds = rng.choice([-1, 1]) * rng.randrange(3, 200) * _SECONDS[unit]
    return lambda locale: dates.format_timedelta(
        seconds,
        granularity=unit,  # type: ignore[arg-type]
        threshold=1000,
        add_direction=True,
        locale=locale,
    )


def _measure(rng: random.Random) -> Phrase:
    amount, unit = rng.randrange(3, 1000), rng.choice(_UNITS)
    return lambda locale: units.format_unit(amount, unit, locale=locale)


def _money(rng: random.Random) -> Phrase:
    amount, currency = rng.randrange(3, 1000), rng.choice(_CURRENCIES)
    return lambda locale: numbers.format_currency(
        amount, currency, "0", locale, currency_digits=False, format_type="name"
    )


def _names(rng: random.Random) -> Phrase:
    table, codes = rng.choice([("territories", _COUNTRIES), ("languages", _TONGUES)])
    return _Names(table, rng.sample(codes, rng.choice([2, 3])))


@dataclasses.dataclass
class _Names:
    table: str
    codes: list[str]

    def __call__(self, locale: Locale) -> str:
        return lists.format_list(self.words(locale), locale=locale)

    def words(self, locale: Locale) -> list[str]:
        return [getattr(locale, self.table)[code] for code in self.codes]


def _is_ambiguous(phrase: Phrase, locale: Locale) -> bool:
    """In Malay, "Spain and Germany" is also "Spanish and German", which may be in training."""
    if not isinstance(phrase, _Names):
        return False
    lists_ = _Names("territories", _COUNTRIES), _Names("languages", _TONGUES)
    countries, tongues = ({word.lower() for word in names.words(locale)} for names in lists_)
    return all(word.lower() in countries & tongues for word in phrase.words(locale))
