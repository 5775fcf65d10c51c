"""What a translation must keep as it is: tags, placeholders, addresses and emoji.

While a line is being translated, each such span is one private-use character, its mask. So the
full stops of a URL end no sentence, and a placeholder is not put into capitals.
"""

import html
import re

import regex

from gshard_moe.errors import UserError
from gshard_moe.text.normalization import normalize

_MOST = 0x4000  # spans of a line, and masks of each kind
# A mask's code point is its kind plus its span's number.
_PLACEHOLDER, _ARGUMENT, _EMOJI, _BREAK, _OPENING, _CLOSING = range(0xF0000, 0x108000, _MOST)


def _masks(first: int, last: int) -> str:
    """The range of these kinds of mask, for a regular expression's character class."""
    return f"{chr(first)}-{chr(last + _MOST - 1)}"


MASKS = _masks(_PLACEHOLDER, _CLOSING)
ARGUMENTS = _masks(_ARGUMENT, _ARGUMENT)  # such as %s, which are filled in order
EMOJI = _masks(_EMOJI, _EMOJI)
BREAKS = _masks(_BREAK, _BREAK)  # tags that part the text, such as <br>
OPENING = _masks(_OPENING, _OPENING)
CLOSING = _masks(_CLOSING, _CLOSING)

MASK = re.compile(f"[{MASKS}]")
is_opening = re.compile(f"[{OPENING}]").match

_NAME = r"[A-Za-z_][\w:.-]*"
_ATTRIBUTES = rf"""(?:\s+{_NAME}(?:\s*=\s*(?:"[^"]*"|'[^']*'|[^\s<>"']+))?)*+\s*"""
_CONVERSION = r"[-+#0]?\d*(?:\.\d+|\.\*)?(?:hh?|ll?|z)?[sdifuxXeEgGcSpr@]"
_ADDRESS = r"(?:[\w.~:/?#@!$&*+,;=%-]|\([\w.,%+-]*\))*(?<![.,;:!?])"
_DOMAIN = r"(?i:com|org|net|edu|gov|int|info|biz|app|dev|xyz)"
_SPAN = regex.compile(
    rf"""
      (?P<code> <(?P<element>code|kbd|samp|var|script|style){_ATTRIBUTES}>[^<]*</(?P=element)> )
    | <(?P<icon>{_NAME}){_ATTRIBUTES}></(?P=icon)>
    | (?P<tag> <(?P<slash>/)?(?P<name>{_NAME}|\d+){_ATTRIBUTES}(?P<empty>/)?> )
    | (?P<break> <!--[^<>]*--> | <[!?][^<>]*> | \\[nrt](?![a-z]) )
    | (?P<argument> (?<!\d)%{_CONVERSION} | \{{\}} )
    | (?P<emoji> (?:\p{{Emoji_Presentation}} | \p{{Emoji}}\ufe0f
                   | (?![©®™‼⁉])\p{{Extended_Pictographic}})
                 (?:[\p{{Emoji_Modifier}}\ufe0f\u20e3\U000e0020-\U000e007f] | \u200d.)* )
    | (?<!\d)%(?:\d+\$|\(\w+\)){_CONVERSION} | %[A-Z_]{{2,}}% | %% | (?<![\w%])%[1-9](?![.,]?\d)
    | [$%\#]?(?P<braces>\{{(?:[^{{}}]++|(?&braces))*+\}}) | (?<!\w)\$[A-Za-z_]\w+\$?
    | (?<![\w.+-])(?:[\w.+-]++@[\w-]+(?:\.[\w-]+)+ | @\w+(?:@[\w-]+(?:\.[\w-]+)+)?)
    | (?a:(?<![\w.+-])(?:[A-Za-z][A-Za-z+]*://|mailto:|(?i:www)\.)){_ADDRESS}
    | (?a:(?<![\w.-])(?:[\w-]++\.)+(?:{_DOMAIN}|(?<=\w\w\.)[a-z]{{2}}|[a-z]{{2}}(?=/))\b)
      (?:[/:]{_ADDRESS})?(?<!:)
    | \[X\d+X\] | \p{{Private_Use}} | [\U000ffffe\U000fffff]
    """,
    regex.VERBOSE,
)
# A quick test that matches every line with a span or an entity, and some others.
_MAY_HOLD = re.compile(
    r"[<{%$@&\\/\u20e3\u2139-\u2bff\u3030\u303d\u3297\u3299\ue000-\U0010ffff]|\.\w|\[X"
)
_ENTITY = re.compile(r"&(?:\w+|#\d+|#[xX][\da-fA-F]+);")
# Without a closing tag these are still markup, whereas <name> or <img> stands for a word.
_ELEMENTS = re.compile(r"(?i)[abipsu]|[bh]r|[dou]l|d[dt]|li|t[dhr]|h\d|div|em|font|span|strong")


class Masked:
    """A line whose `text` is normalised, with its spans masked and its entities unescaped."""

    def __init__(self, line: str) -> None:
        self._spans: list[str] = []
        self._entities: dict[int, str] = {}
        if _MAY_HOLD.search(line):
            line = _ENTITY.sub(self._unescaped, self._masked(line))
        self.text = normalize(line)

    def restored(self, text: str) -> str:
        """Puts the spans and entities back into a translation of the masked text."""
        if self._entities:
            text = text.translate(self._entities)
        if self._spans:
            text = MASK.sub(lambda mask: self.span(mask[0]), text)
        return text

    def span(self, mask: str) -> str:
        return self._spans[ord(mask) % _MOST]

    def placeholder(self, span: str) -> str:
        """A new mask, for which the translation gets this span."""
        self._spans.append(span)
        return chr(_PLACEHOLDER + len(self._spans) - 1)

    def closing(self, opening: str) -> str:
        """The mask of the tag that pairs with this one."""
        return chr(_CLOSING + self._partners[ord(opening) % _MOST])

    def _masked(self, line: str) -> str:
        matches = list(_SPAN.finditer(line))
        if len(matches) > _MOST:
            raise UserError(f"A line has over {_MOST:,} tags and placeholders. Split it.")
        self._spans = [match[0] for match in matches]
        self._partners = _pairs(matches)
        kinds = list(map(_kind, matches))
        for opening, closing in self._partners.items():
            kinds[opening], kinds[closing] = _OPENING, _CLOSING
        masks = (chr(kind + number) for number, kind in enumerate(kinds))
        return _SPAN.sub(lambda _: next(masks), line)

    def _unescaped(self, entity: re.Match[str]) -> str:
        character = html.unescape(entity[0])
        if len(character) > 1 or MASK.match(character):  # one that HTML does not define
            return self.placeholder(entity[0])
        if not character.isalnum():
            self._entities.setdefault(ord(character), entity[0])
        return character


def _kind(match: regex.Match[str]) -> int:
    """The kind of mask for a span. The caller overrides it for paired tags."""
    if match["break"] or match["slash"] or (match["name"] and _ELEMENTS.fullmatch(match["name"])):
        return _BREAK
    if match["argument"]:
        return _ARGUMENT
    return _EMOJI if match["emoji"] else _PLACEHOLDER


def _pairs(matches: list[regex.Match[str]]) -> dict[int, int]:
    """For each opening tag that is closed in order, the number of its closing tag."""
    pairs: dict[int, int] = {}
    unclosed: list[tuple[str, int]] = []
    for number, match in enumerate(matches):
        if not match["tag"] or match["empty"]:
            continue
        name = match["name"].lower()
        if not match["slash"]:
            unclosed.append((name, number))
        elif any(other == name for other, _ in unclosed):
            while (last := unclosed.pop())[0] != name:
                pass
            pairs[last[1]] = number
    return pairs
