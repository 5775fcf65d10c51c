"""Cutting a line that is longer than anything the model saw into parts that it can translate."""

import re
from collections.abc import Callable

# From the best place to cut to the worst: after a sentence, a clause, a word, a character.
_BOUNDARIES = [
    re.compile(r"[.!?…؟।]+[\"'”’»)]*\s+|[。！？]+[”」』]*"),
    re.compile(r"[,;:]\s+|[，；：、]"),
    re.compile(r"\s+"),
    re.compile(r"."),
]


def split_line(text: str, fits: Callable[[str], bool], level: int = 0) -> list[str]:
    """Parts that each fit and that together hold all of `text`. Sentences stay apart."""
    if len(text) == 1 or fits(text):
        return [text]
    for i, boundary in enumerate(_BOUNDARIES[level:], level):
        if cuts := [match.end() for match in boundary.finditer(text) if match.end() < len(text)]:
            if i:
                cuts = [min(cuts, key=lambda cut: abs(2 * cut - len(text)))]
            parts = (text[a:b].strip() for a, b in zip([0, *cuts], [*cuts, None], strict=True))
            return [piece for part in parts if part for piece in split_line(part, fits, max(i, 1))]
    return [text]
