"""PO and XLIFF files, through the Translate Toolkit. Only finished translations are read.

The toolkit is imported on demand, as it takes a while to load.
"""

import re
from collections.abc import Iterator
from typing import Any

from gshard_moe.data.formats.columns import Record
from gshard_moe.data.formats.readers import SourceFile, register_reader, use_declared_encoding
from gshard_moe.data.formats.xml_parser import checked_xml, marked_up, unwrapped
from gshard_moe.data.languages import spelled
from gshard_moe.errors import UserError

_CHARSET = re.compile(rb'(?m)^"Content-Type:.*charset= *(?!CHARSET|(?i:utf-?16))([\w-]+)')
_SINGULAR = re.compile(r"==\s*1\b[^?:]*\?\s*(\d)")  # as in `n==0 ? 0 : n==1 ? 1 : 2`
_SCRIPTS = {"latin": "-Latn", "cyrillic": "-Cyrl"}  # as in sr@latin
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"


@register_reader("po")
def read_po(file: SourceFile) -> Iterator[Record]:
    from translate.storage import poparser, pypo

    use_declared_encoding(file, _CHARSET)
    file.has_inline_markup = True
    catalog = pypo.pofile(noheader=True)
    state = poparser.PoParseState([f"{line}\n" for line in file.lines()], catalog.create_unit)
    try:
        poparser.parse_units(state, catalog)
    except ValueError:
        raise UserError(
            f"{file.name}, line {state.lineno} is not valid PO: {state.next_line.strip()[:60]}"
        ) from None
    # Gettext takes it that messages are in English.
    languages = catalog.parseheader().get("X-Source-Language") or "en", catalog.gettargetlanguage()
    singular = _SINGULAR.search(catalog.getheaderplural()[1] or "")
    for unit in catalog.units:
        if unit.isheader() or unit.isobsolete():
            continue
        file.line = unit.line_number
        for texts in _forms(unit, int(singular[1]) if singular else 0):
            yield {} if unit.isfuzzy() else _record(file, languages, texts)


def _forms(unit: Any, singular: int) -> list[tuple[str, str]]:
    """A message with its translation, or its singular and its plural with one form each."""
    if not unit.hasplural():
        return [(str(unit.source), str(unit.target))]
    one, many = map(str, unit.source.strings)
    forms = list(map(str, unit.target.strings))
    if len(forms) == 1:  # the language has one form for every number
        return [(many, forms[0])]
    form = forms.pop(singular) if singular < len(forms) else ""
    return [(one, form), (many, forms[-1])]


@register_reader("xliff")
def read_xliff(file: SourceFile) -> Iterator[Record]:
    for unit in _xliff_units(file):
        element, sides = unit.xmlelement, (unit.source_dom, unit.target_dom)
        file.line = element.sourceline
        if sides[0] is None or sides[1] is None or not _is_finished(element, sides[1]):
            yield {}
            continue
        languages = (
            _inherited(element, "source-language", "srcLang") or sides[0].get(_XML_LANG),
            _inherited(element, "target-language", "trgLang") or sides[1].get(_XML_LANG),
        )
        originals = (own for u in element.iterancestors("{*}unit") for own in u.iter("{*}data"))
        data = {own.get("id"): marked_up(own, {}) for own in originals}
        yield _record(file, languages, (marked_up(sides[0], data), marked_up(sides[1], data)))


def _xliff_units(file: SourceFile) -> list[Any]:
    from translate.storage import xliff, xliff2

    text, root = checked_xml(file)
    store = xliff2.Xliff2File() if root.get("version", "").startswith("2") else xliff.xlifffile()
    try:
        store.parse(text.encode())
    except SyntaxError as error:
        raise UserError(f"{file.name} is not valid XML: {error.msg}.") from None
    except (AssertionError, StopIteration, ValueError):  # how the toolkit refuses other XML
        raise UserError(
            f"{file.name} has no <file> within <xliff>, as XLIFF does. Set the source's format."
        ) from None
    return store.units


def _is_finished(unit: Any, target: Any) -> bool:
    """Whether a translation is final.

    The toolkit's own test calls every unit fuzzy that lacks the optional approved="yes".
    """
    if _inherited(unit, "translate") == "no" or unit.get("restype") == "x-gettext-domain-header":
        return False
    if state := target.get("state") or unit.get("state"):
        return state not in ("new", "initial") and not state.startswith("needs-")
    return unit.get("approved") != "no" and target.get("state-qualifier") != "fuzzy-match"


def _inherited(element: Any, *names: str) -> str | None:
    values = (own.get(name) for own in (element, *element.iterancestors()) for name in names)
    return next(filter(None, values), None)


def _record(
    file: SourceFile, languages: tuple[str | None, str | None], texts: tuple[str, str]
) -> Record:
    """The record of a pair, or an empty one if it has no translation.

    The source's `columns` overrule the languages that the file names.
    """
    if not all(text.strip() for text in texts):
        return {}
    columns = {place: language for language, place in file.hints.columns.items()}
    source, target = (columns.get(place, own) for place, own in enumerate(languages, 1))
    if not (source and target):
        raise UserError(
            f"{file.name}, line {file.line}: the file does not name both of its languages. "
            "Name the original's and then the translation's, as in {path: FILE, columns: [en, de]}."
        )
    return {_tag(source): unwrapped(texts[0]), _tag(target): unwrapped(texts[1])}


def _tag(locale: str) -> str:
    name, _, modifier = locale.partition("@")
    return spelled(name + _SCRIPTS.get(modifier, ""))
