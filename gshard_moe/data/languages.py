"""Language tags: telling them from other words, and matching those of a config to a corpus."""

import functools
import re
from collections.abc import Collection

from babel import Locale, UnknownLocaleError
from babel.core import get_global

from gshard_moe.errors import UserError

_TAG = re.compile(r"[A-Za-z]{2,3}([-_]([A-Za-z]{2}|[A-Za-z]{4}|\d{3}))*")
_FURTHER_SCRIPTS = {
    **{code: ["Latn", "Cyrl"] for code in ("sr", "bs", "uz", "az", "kk", "tk", "tt")},
    **{code: ["Latn", "Arab"] for code in ("ku", "ug")},
    "pa": ["Arab"],
    "sd": ["Deva"],
}
_ALIASES = {"no": "nb", "pbt": "ps", "quy": "qu", "fuv": "ff"}  # that NLLB needs, and CLDR lacks
REGIONAL_CODES = {"pob": "pt-BR"}  # of OPUS-MT
_OWN_CODES = {"ns": "nso"}  # of M2M-100
_PREFERRED = {"zh": "cmn"}  # OPUS-MT's models of Chinese have this code, and only some have zho
_SERBO_CROATIAN = ("sh", "hbs")
# Macrolanguages that public models are named after, with the members that CLDR lists separately.
_MACROLANGUAGES = {
    _SERBO_CROATIAN: ("bs", "hr", "sr"),
    ("ar", "ara"): ("acm", "acq", "aeb", "afb", "ajp", "apc", "arq", "ars", "ary", "arz"),
    ("az", "aze"): ("azb",),
    ("et", "est"): ("vro",),
    ("ku", "kur"): ("ckb", "sdh"),
    ("lv", "lav"): ("ltg",),
    ("ms", "msa"): ("bjn", "id", "min", "zlm"),
    ("no", "nor"): ("nn",),
    ("sq", "sqi"): ("aln",),
    ("zh", "zho"): ("cjy", "gan", "hak", "hsn", "lzh", "nan", "wuu", "yue"),
}
_SCRIPT_GROUPS = {
    "Hans": ["Hani"],
    "Hant": ["Hani"],
    "Jpan": ["Hani", "Hira", "Kana"],
    "Kore": ["Hang", "Hani"],
}


@functools.lru_cache(4096)
def spelled(tag: str) -> str:
    """The usual spelling of a tag or an English name: pt-BR for PT_br, and de for German."""
    tag = tag.strip()
    if len(tag) > 3 and tag.casefold() in _names():
        tag = _names()[tag.casefold()]
    if not _TAG.fullmatch(tag):
        return tag
    base, *rest = re.split("[-_]", tag)
    return "-".join([base.lower(), *(p.title() if len(p) == 4 else p.upper() for p in rest)])


def is_language(word: str) -> bool:
    tag = spelled(word)
    return bool(_TAG.fullmatch(tag)) and _shortest(tag).split("-")[0] in _english().languages


def is_placeholder(word: str) -> bool:
    """Whether a side's name promises no human language, as in a task with numbers or code."""
    return word.lower() in ("src", "tgt", "trg") or not is_language(word)


def english_name(language: str) -> str:
    return _english().languages.get(base_language(language), language)


@functools.cache
def own_name(language: str) -> str | None:
    """The language's name for itself in lower case, such as `deutsch`."""
    try:
        return (Locale.parse(spelled(language), sep="-").language_name or "").casefold() or None
    except (ValueError, UnknownLocaleError):
        return None


def variants(wanted: str, tags: Collection[str], asked: Collection[str] = ()) -> list[str]:
    """The `tags` that serve a language: its own, and regional ones, as en-GB serves en.

    If there are several, a regional tag that is itself `asked` for is left out.
    """
    short = _shortest(spelled(wanted))
    exact = [spelled(wanted)] if spelled(wanted) in tags else []
    exact = exact or sorted(tag for tag in tags if _shortest(tag) == short)
    if len(exact) > 1:
        raise _ambiguous(wanted, exact)
    regional = sorted(tag for tag in tags if _shortest(tag).startswith(f"{short}-"))
    if len(exact + regional) > 1:
        apart = set(map(spelled, asked))
        regional = [tag for tag in regional if tag not in apart]
    if exact:
        return exact + [tag for tag in regional if _script(tag) == _script(short)]
    if len(set(map(_script, regional))) > 1:  # a model could not know which to write
        raise _ambiguous(wanted, regional)
    return regional


def closest(wanted: str, codes: Collection[str], *, writes: bool = False) -> str | None:
    """The code of a public model that serves a language, as deu_Latn serves de.

    The match is stricter if the model `writes` the language: zho reads both Chinese scripts, but
    writes only one.
    """
    if wanted in codes:
        return wanted
    tag = spelled(wanted)
    near = _same_language(tag, codes) or [code for code in codes if _covers(code, tag, writes)]
    if len({(_meant(code), _script(spelled(code))) for code in near}) > 1:
        raise UserError(f"'{wanted}' could be {' or '.join(near)}. Write one of these.")

    def distance(code: str) -> tuple[bool, bool, str]:
        """Ranks codes that mean the same, such as pt_br and pt_BR, or cmn_Hans and zho_Hans."""
        base = tag.split("-")[0]
        is_as_typed = code.replace("_", "-") == wanted.replace("_", "-")
        return not is_as_typed, not code.startswith(_PREFERRED.get(base, base)), code

    return min(near, key=distance, default=None)


def _same_language(tag: str, codes: Collection[str]) -> list[str]:
    """The codes of the tag's own language that come nearest to its script and its region."""
    near = [code for code in codes if spelled(code) == tag]
    near = near or [code for code in codes if _meant(code)[0] == _meant(tag)[0]]
    in_script = [code for code in near if _share_script(spelled(code), tag)]
    if in_script or "-" in tag:
        near = in_script
    in_region = [code for code in near if _meant(code) == _meant(tag)]
    near = in_region or [code for code in near if not _meant(code)[1]] or near
    return [code for code in near if re.search("-[A-Z][a-z]{3}", spelled(code))] or near


def _covers(code: str, tag: str, writes: bool) -> bool:
    """Whether a code stands for more than the tag: for more scripts, or for a macrolanguage."""
    language = _meant(tag)[0]
    members = next((own for names, own in _MACROLANGUAGES.items() if code in names), ())
    if writes:  # only the members of Serbo-Croatian are written so alike that one code will do
        return code in _SERBO_CROATIAN and language in members and _script(tag) == "Latn"
    is_same = code.isalpha() and _meant(code)[0] == language
    return (is_same or language in members) and set(scripts(tag)) <= set(scripts(language))


def _share_script(one: str, other: str) -> bool:
    found = {_script(one), _script(other)}
    return len(found) == 1 or found == {"Kore", "Hang"}


@functools.lru_cache(4096)
def _meant(code: str) -> tuple[str, str]:
    """The language that a code means, and any region. Dari's prs gives fa and AF."""
    base, *rest = _unabridged(spelled(code)).split("-")
    base, *implied = get_global("language_aliases").get(base, base).split("_")
    region = next((part for part in [*rest, *implied] if len(part) != 4), "")
    return _ALIASES.get(base, base), region


def _unabridged(tag: str) -> str:
    return (REGIONAL_CODES | _OWN_CODES).get(tag, tag)


def is_same_tag(first: str, second: str) -> bool:
    return _shortest(spelled(first)) == _shortest(spelled(second))


def base_language(tag: str) -> str:
    """The shortest code without region or script: pt for pt-BR and for por."""
    return _shortest(spelled(tag)).split("-")[0]


@functools.cache
def scripts(language: str) -> tuple[str, ...]:
    """The Unicode scripts that a language is written in; none if it is unknown."""
    base, *rest = _shortest(spelled(language)).split("-")
    if not any(len(part) == 4 for part in rest):
        likely = get_global("likely_subtags").get(base, "").split("_")[1:]
        rest = likely + _FURTHER_SCRIPTS.get(base, [])
    codes = {part for part in rest if len(part) == 4}
    return tuple(sorted({script for code in codes for script in _SCRIPT_GROUPS.get(code, [code])}))


def _script(tag: str) -> str | None:
    """The script that a tag names or implies, as zh-TW implies Hant."""
    base, *rest = _shortest(_unabridged(tag)).split("-")
    likely = get_global("likely_subtags")
    implied = likely.get("_".join([base, *rest[:1]]), likely.get(base, "")).split("_")[1:]
    return next((part for part in [*rest, *implied] if len(part) == 4), None)


def _ambiguous(wanted: str, tags: list[str]) -> UserError:
    return UserError(
        f"'{wanted}' could be {' or '.join(tags)}. Name one in data.directions, as in {tags[0]}:en."
    )


@functools.lru_cache(4096)
def _shortest(tag: str) -> str:
    """The tag with a two-letter language code in place of a three-letter one, if there is one."""
    base, hyphen, rest = tag.partition("-")
    alias = get_global("language_aliases").get(base, base) if len(base) == 3 else base
    return alias.split("_")[0] + hyphen + rest


@functools.cache
def _english() -> Locale:
    return Locale("en")


@functools.cache
def _names() -> dict[str, str]:
    return {name.casefold(): code for code, name in _english().languages.items()}
