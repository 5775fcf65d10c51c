"""What can be wrong with a sentence pair: finding it, and repairing the text where possible."""

import collections
import enum
import functools
import re
from collections.abc import Collection, Sequence

import ftfy
import regex
from fontTools import unicodedata

from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.files.lines import one_line
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.data.languages import scripts, spelled
from gshard_moe.storage.cache import cached_json

_LETTER = regex.compile(r"\p{L}")
_TAGS_ALONE = re.compile(r"(<[/?!]?[A-Za-z][^<>]*>\s*)+")

_ENTITY = re.compile(r"&#?\w+;")
_ESCAPED_IN_XML = frozenset("&<>\"'")
# A closing or an empty tag, or one with an attribute. A lone <name> is as often a placeholder.
_TAG = re.compile(r"""</[A-Za-z][\w:.-]*>|<[A-Za-z][\w:.-]*(\s*/>|\s+[\w:-]+=["'])""")
_LEAST_TAGGED = 0.05  # of the lines of a file that is XML throughout

_SCRIPTS_VERSION = 1
_LATIN = "Latn"
_NO_SCRIPT = ("Zyyy", "Zinh", "Zzzz")
_KANA = ("Hira", "Kana")
_LEAST_SHARE, _LEAST_LINES = 0.1, 3  # a script with fewer lines is not a main one


class Fault(enum.IntFlag):
    """The names are those in the output of `check`."""

    empty = enum.auto()
    too_long = enum.auto()
    duplicates = enum.auto()
    copies = enum.auto()
    wrong_script = enum.auto()
    markup = enum.auto()
    entities = enum.auto()
    garbled = enum.auto()


REPAIRABLE = Fault.entities | Fault.garbled


def in_wrong_script(texts: Sequence[str], scripts: Sequence[str]) -> list[int]:
    """The indices of the texts that have letters, but none in any of `scripts`."""
    try:
        expected = regex.compile("|".join(rf"\p{{Script={name}}}" for name in scripts)).search
    except regex.error:  # a script that Unicode does not name
        return []
    if "Latn" in scripts:  # a shortcut for most lines
        unsure = (i for i, text in enumerate(texts) if not (text.isascii() or expected(text)))
    else:
        unsure = (i for i, text in enumerate(texts) if not expected(text))
    return [i for i in unsure if _LETTER.search(texts[i])]


def only_markup(texts: Sequence[str]) -> list[int]:
    """The indices of the texts that are nothing but tags, as between Europarl's speeches."""
    if "<" not in "".join(texts):
        return []
    return [i for i, text in enumerate(texts) if _TAGS_ALONE.fullmatch(text)]


def _characters(encoding: str, codes: bytes) -> str:
    return re.escape(codes.decode(encoding, "ignore"))


def _misread_utf8() -> re.Pattern[str]:
    """A pattern for two bytes of UTF-8 that were decoded in another encoding.

    It picks the lines to show to ftfy, which is too slow to see them all.
    """
    rest = bytes(range(0x80, 0xC0))
    # In the last three most such pairs are sound, so only Latin, Cyrillic and quotes are sought.
    every, some = bytes(range(0xC2, 0xF5)), b"\xc3\xc4\xc5\xd0\xd1\x80"
    starts = {"latin-1": every, "cp1252": every, "cp1250": some, "cp1251": some, "macroman": some}
    pairs = "|".join(
        f"[{_characters(e, own)}][{_characters(e, rest)}]" for e, own in starts.items()
    )
    seconds = "".join(_characters(encoding, rest) for encoding in starts)
    unit = r"(?<![^\W\d]..)(?<![ÂÃ].)([ -@]|$)"  # a pair that stands alone, as Å² does
    return re.compile(f"[{seconds}](?<={pairs})(?!{unit})")  # the rarer one first, for speed


_MISREAD = _misread_utf8()


def is_xml(bitext: Bitext) -> bool:
    """Whether so many lines have tags that `&lt;` must stay escaped in all of them."""
    sample = [text for file in bitext.files[:2] for text in file.sample.values()]
    return sum(bool(_TAG.search(text)) for text in sample) > _LEAST_TAGGED * len(sample)


def repairs(
    texts: Sequence[str], in_xml: bool, faults: Fault = REPAIRABLE
) -> dict[int, tuple[str, Fault]]:
    """For each text with any of `faults`, by index: the repaired text and the faults it had.

    `entities` are HTML entities, and `garbled` is UTF-8 that was decoded twice.
    """
    found = {}
    for i, text in enumerate(texts):
        if "&" not in text and (text.isascii() or not _MISREAD.search(text)):
            continue
        unescaped = _unescaped(text, in_xml) if Fault.entities in faults else text
        decoded = _decoded(unescaped) if Fault.garbled in faults else unescaped
        had = Fault.entities * (unescaped != text) | Fault.garbled * (decoded != unescaped)
        if had:
            found[i] = one_line(decoded), Fault(had)  # `&#10;` must not start a line
    return found


def repaired(texts: Sequence[str], in_xml: bool) -> list[str]:
    found = repairs(texts, in_xml)
    return [found[i][0] if i in found else text for i, text in enumerate(texts)]


def _unescaped(text: str, in_xml: bool) -> str:
    kept = _ESCAPED_IN_XML if in_xml or _TAG.search(text) else ()

    def character(entity: re.Match[str]) -> str:
        meant = ftfy.fixes.unescape_html(entity[0])
        return entity[0] if meant in kept else meant

    while (plainer := _ENTITY.sub(character, text)) != text:  # as for `&amp;quot;`
        text = plainer
    return text


def _decoded(text: str) -> str:
    return ftfy.fix_encoding(text) if _MISREAD.search(text) else text


def right_scripts(bitext: Bitext) -> list[tuple[str, ...]]:
    """The acceptable scripts of each side: its language's usual ones, and its file's own.

    An unknown language has none, and is not checked.
    """
    languages = bitext.direction
    usual = [scripts(language) for language in languages]
    main = map(main_scripts, bitext.files, languages)
    unusual = [set(found) - set(own) for found, own in zip(main, usual, strict=True)]
    is_swapped = unusual[0] & set(usual[1]) and unusual[1] & set(usual[0])
    return [
        own if is_swapped or _names_script(language) else (*own, *sorted(more))
        for language, own, more in zip(languages, usual, unusual, strict=True)
    ]


def main_scripts(file: TextFile, language: str) -> dict[str, float]:
    """The scripts that many lines are in, each with its share of a sample, the largest first."""
    usual = scripts(language)

    def count() -> dict[str, float]:
        texts = repaired(list(file.sample.values()), in_xml=False)
        counts = collections.Counter(filter(None, (script_of(text, usual) for text in texts)))
        most = max(counts.values(), default=0)
        least = min(max(_LEAST_SHARE * counts.total(), _LEAST_LINES), most)
        return {script: n / counts.total() for script, n in counts.most_common() if n >= least}

    return cached_json("scripts", [_SCRIPTS_VERSION, file.digest, usual], count) if usual else {}


def script_of(text: str, usual: Collection[str]) -> str | None:
    """The script of a text, preferring a `usual` one.

    Latin comes last, because Latin names turn up in text of any script.
    """
    found = set(filter(None, map(_script_of_letter, set(text))))
    script = min(found & set(usual) or found, key=lambda own: (own == _LATIN, own), default=None)
    return "Hani" if script in _KANA and "Hani" in usual else script  # Japanese is one system


def script_name(script: str) -> str:
    return str(unicodedata.script_name(script))


def _names_script(language: str) -> bool:
    return bool(re.search("-[A-Z][a-z]{3}", spelled(language)))


@functools.cache
def _script_of_letter(character: str) -> str | None:
    script = unicodedata.script(character)
    return script if character.isalpha() and script not in _NO_SCRIPT else None
