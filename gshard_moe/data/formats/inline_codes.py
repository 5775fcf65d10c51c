"""The markup that the inline codes of TMX and XLIFF stand for.

A file need not hold that markup. A code then becomes XLIFF's own neutral tag, <g> or <x/>.
"""

import re
from collections.abc import Mapping
from typing import Any

# These hold the original's markup as their text, if at all.
CODES = {"bpt", "ept", "it", "ph", "ut", "x", "bx", "ex", "sc", "ec"}

_PAIRS = {"g", "pc"}  # these enclose text
_STARTS, _ENDS = {"bpt", "bx", "sc"}, {"ept", "ex", "ec"}


def unwrapped(text: str) -> str:
    return re.sub(r"\s*\n\s*", " ", text) if "\n" in text else text


def neutral_tag(name: str, attributes: Mapping[str, str]) -> str:
    if name in _ENDS:
        return "</g>"
    # In TMX it is `x` that matches a code across languages, and `i` may differ.
    id_ = attributes.get("x") or attributes.get("i") or attributes.get("id")
    label = f' id="{id_}"' if id_ else ""
    return f"<g{label}>" if name in _STARTS else f"<x{label}/>"


def marked_up(element: Any, data: Mapping[str, str]) -> str:
    """The text in an XLIFF element. `data` is the unit's <originalData>, by id."""
    parts = [element.text or ""]
    for child in element:
        if isinstance(child.tag, str):  # no comment
            parts.append(_markup(child, data))
        parts.append(child.tail or "")
    return "".join(parts)


def _markup(element: Any, data: Mapping[str, str]) -> str:
    name, attributes = element.tag.rpartition("}")[2], element.attrib
    inner = marked_up(element, data)

    def original(side: str = "") -> str | None:
        return data.get(attributes.get(f"dataRef{side}")) or attributes.get(f"disp{side}")

    if name in _PAIRS:
        start, end = original("Start"), original("End")
        if not (start and end):
            start, end = neutral_tag("bpt", attributes), neutral_tag("ept", attributes)
        return start + inner + end
    if name in CODES:
        return inner or original() or attributes.get("equiv-text") or neutral_tag(name, attributes)
    return inner  # an annotation, such as <mrk>
