"""Cutting a request's text or HTML into the lines to translate, and putting it together again."""

import re
from collections.abc import Sequence

_LINE = re.compile(r"\S(?:[^\r\n]*\S)?")
_ATTRIBUTES = r"""(?:[^<>"']|"[^"]*+"|'[^']*+')*+"""
_BLOCKS = (
    "address|article|aside|blockquote|body|br|button|caption|d[dlt]|details|div|fieldset|"
    "figcaption|figure|footer|form|h[1-6r]|head|header|html|legend|li|link|main|meta|nav|[ou]l|"
    "option|p|section|select|summary|t[dhr]|table|tbody|tfoot|thead|title"
)
# What stays as it is, and parts the text. Other tags go to the translator with their sentence.
_FRAME = re.compile(
    rf"""<!--.*?(?:-->|\Z) | <[!?][^<>]*+>
    | <(?P<raw>script|style|pre|textarea)(?=[\s>]).*?(?:</(?P=raw)\s*>|\Z)
    | <(?P<kept>\w+)\s[^<>]*?\btranslate=["']?no\b.*?(?:</(?P=kept)\s*>|\Z)
    | </?(?:{_BLOCKS})(?=[\s/>]){_ATTRIBUTES}>""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_WRAP = re.compile(r"(?<![ \t])[ \t]*+[\r\n]\s*")
_MARKUP = re.compile(rf"</?[A-Za-z]{_ATTRIBUTES}>|<|&(?!#?\w+;)")


class Document:
    def __init__(self, text: str, is_html: bool) -> None:
        self.text, self._is_html = text, is_html
        self._places = _runs(text) if is_html else [line.span() for line in _LINE.finditer(text)]
        self.lines = [text[start:end] for start, end in self._places]
        if is_html:
            self.lines = [_WRAP.sub(" ", line) for line in self.lines]

    def words(self) -> str:
        """The text from which to tell its language."""
        text = " ".join(self.lines)
        return _MARKUP.sub(" ", text) if self._is_html else text

    def with_lines(self, translations: Sequence[str]) -> str:
        parts: list[str] = []
        done = 0
        for (start, end), line, new in zip(self._places, self.lines, translations, strict=True):
            parts += self.text[done:start], _escaped(new, line) if self._is_html else new
            done = end
        return "".join(parts) + self.text[done:]


def _runs(html: str) -> list[tuple[int, int]]:
    """The start and end of each stretch of text and inline tags, without the spaces around it."""
    ends = [0, *(end for frame in _FRAME.finditer(html) for end in frame.span()), len(html)]
    places = []
    for start, end in zip(ends[::2], ends[1::2], strict=True):
        if run := html[start:end].strip():
            first = html.index(run, start)
            places.append((first, first + len(run)))
    return places


def _escaped(translation: str, source: str) -> str:
    """What the model wrote is text. Only the source's own tags are markup."""
    tags = {tag for tag in _MARKUP.findall(source) if len(tag) > 1}

    def escape(found: re.Match[str]) -> str:
        if found[0] in tags:
            return found[0]
        return "&amp;" if found[0] == "&" else found[0].replace("<", "&lt;")

    return _MARKUP.sub(escape, translation)
