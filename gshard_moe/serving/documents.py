"""Cutting a request's text or HTML into the lines to translate, and putting it together again."""

import collections
import re
from collections.abc import Sequence

_ATTRIBUTE = re.compile(r"""([^\s/>][^\s/>=]*+)(?:\s*=\s*("[^"]*"|'[^']*'|[^\s>]*))?""")
_MARKUP = re.compile(
    rf"""<!--.*?(?:-->|\Z) | <[!?][^<>]*+>
    | <(?P<raw>script|style|textarea)(?=[\s/>]).*?(?:</(?P=raw)\s*>|\Z)
    | <(?P<slash>/?)(?P<name>[a-z][^\s/>]*+)
      (?P<attributes>(?:[\s/]+|{_ATTRIBUTE.pattern})*)(?:>|\Z)""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_BLOCK = re.compile(
    "(?i)address|article|aside|blockquote|body|br|button|caption|d[dlt]|details|div|fieldset|"
    "figcaption|figure|footer|form|h[1-6r]|head|header|html|legend|li|link|main|meta|nav|[ou]l|"
    "option|p|pre|section|select|summary|t[dhr]|table|tbody|tfoot|thead|title"
)
_VOID = re.compile("area|base|br|col|embed|hr|img|input|link|meta|source|track|wbr")
_ENDED_BY_THE_NEXT = re.compile("p|li|d[dt]|t[dhr]|option")
_WRAP = re.compile(r"(?<![ \t])[ \t]*+[\r\n]\s*")
_TAG_OR_SIGN = re.compile(r"<[^<>]*>|<|&(?!#?\w+;)")


class Document:
    """Plain text. Blank lines count, so that lines have the numbers that `translate` gives."""

    def __init__(self, text: str) -> None:
        self.text, self._parts = text, self._split(text)
        self.lines = [part.strip() for part in self._parts[1::2]]

    def words(self) -> str:
        """The text from which to tell its language."""
        return " ".join(self.lines)

    def with_lines(self, translations: Sequence[str]) -> str:
        parts = self._parts.copy()
        own = zip(parts[1::2], self.lines, translations, strict=True)
        parts[1::2] = [part.replace(line, new, 1) for part, line, new in own]
        return "".join(parts)

    def _split(self, text: str) -> list[str]:
        """The lines, and what stands before, between and after them."""
        return ["", *re.split(r"(\r\n?|\n)", text), ""]


class HtmlDocument(Document):
    """A line is the text between block tags, with a plain tag in place of each inline one."""

    def __init__(self, text: str) -> None:
        self._markup: dict[str, str] = {}
        super().__init__(text)

    def words(self) -> str:
        return _TAG_OR_SIGN.sub(" ", super().words())

    def with_lines(self, translations: Sequence[str]) -> str:
        return super().with_lines([_TAG_OR_SIGN.sub(self._restored, x) for x in translations])

    def _split(self, text: str) -> list[str]:
        parts: list[str] = []
        between: list[str] = []
        run: list[str] = []
        done = 0

        def end_line() -> None:
            if (line := "".join(run)).strip():
                parts.extend(["".join(between), line.replace(line.strip(), _unwrapped(line), 1)])
                between.clear()
            else:
                between.append(line)
            run.clear()

        while tag := _MARKUP.search(text, done):
            run.append(text[done : tag.start()])
            done = _element_end(tag) if _is_kept(tag) else tag.end()
            if tag["name"] and not _BLOCK.fullmatch(tag["name"]):
                run.append(self._plain(tag, text[tag.start() : done]))
            else:
                end_line()
                between.append(text[tag.start() : done])
        run.append(text[done:])
        end_line()
        return [*parts, "".join(between)]

    def _plain(self, tag: re.Match[str], markup: str) -> str:
        name = re.sub(r"\W", "_", tag["name"])
        number = f' n="{len(self._markup)}"' if tag["attributes"] and not tag["slash"] else ""
        is_whole = number and (_is_kept(tag) or tag[0].endswith("/>"))
        plain = f"<x{number}/>" if is_whole else f"<{tag['slash']}{name}{number}>"
        self._markup[plain] = markup
        return plain

    def _restored(self, found: re.Match[str]) -> str:
        """What the model wrote is text. Only the source's own tags are markup."""
        return self._markup.get(found[0]) or found[0].replace("&", "&amp;").replace("<", "&lt;")


def _unwrapped(line: str) -> str:
    return _WRAP.sub(" ", line.strip())


def _is_kept(tag: re.Match[str]) -> bool:
    if not tag["name"] or tag["slash"]:
        return False
    attributes = dict(_ATTRIBUTE.findall(tag["attributes"].lower()))
    return tag["name"].lower() == "pre" or attributes.get("translate", "").strip("\"'") == "no"


def _element_end(opening: re.Match[str]) -> int:
    name = opening["name"].lower()
    if _VOID.fullmatch(name) or opening[0].endswith("/>"):
        return opening.end()
    unclosed: collections.Counter[str] = collections.Counter()
    for tag in _MARKUP.finditer(opening.string, opening.end()):
        own = (tag["name"] or "").lower()
        if tag["slash"] and not unclosed[own]:  # its own end, or that of its parent
            return tag.end() if own == name else tag.start()
        is_nested = any(unclosed[outer] for outer in ("ul", "ol", "dl", "table"))
        if own == name and _ENDED_BY_THE_NEXT.fullmatch(name) and not is_nested:
            return tag.start()
        unclosed[own] += -1 if tag["slash"] else 1
    return len(opening.string)
