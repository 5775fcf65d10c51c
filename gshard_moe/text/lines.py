"""The stages that take a line to the model and back: sentences, case, tags and stand-ins."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from gshard_moe.config import DecodeConfig
from gshard_moe.text import tags
from gshard_moe.text.normalization import normalize, without_invisible
from gshard_moe.text.sentences import Segments, cut_to_fit, has_letters, split_sentences
from gshard_moe.text.spans import Masked
from gshard_moe.text.spelling import Spelling, in_capitals, is_in_capitals
from gshard_moe.text.stand_ins import Carrier
from gshard_moe.text.steps import Query, Steps, Translation, Translations, combined, together
from gshard_moe.text.terms import TermIndex, replaced

Stage = Callable[[str], Steps[Translations]]


class Setting(NamedTuple):
    """What all the lines of one call share."""

    decode: DecodeConfig
    spelling: Spelling
    room: int  # the most tokens that a source may have
    sources: Collection[str]  # the languages that a line may be in
    target: str
    terms: TermIndex = TermIndex()


class LineSteps:
    """Translates one line. Each stage handles one concern, and passes the rest to the next."""

    def __init__(self, number: int, text: str, prefix: str, setting: Setting) -> None:
        self.number = number
        self.is_long = False  # whether a sentence was too long, and had to be cut
        self._text, self._prefix = text, prefix
        self._setting, self._decode, self._spelling = setting, setting.decode, setting.spelling

    def __call__(self) -> Steps[Translations]:
        decode = self._decode
        text = self._text if decode.verbatim else without_invisible(self._text)
        is_copied = decode.keep_symbols and not has_letters(text) and not self._prefix
        if not text or (is_copied and not self._setting.terms.find(text)):
            return [Translation(text)]
        if decode.verbatim:
            return (yield from self._verbatim(text))
        self._line = line = Masked(text)
        text = self._without_unread_terms(line.text)
        if self._prefix:
            found = yield from self._prefixed(text)
        else:
            found = yield from self._segmented(self._sentences(text), self._cased)
        return [one.with_text(line.restored(one.text)) for one in found]

    def _without_unread_terms(self, text: str) -> str:
        """A term that would be carried over, and not translated, carries its target instead."""
        new = {}
        for source, (target, *_) in self._setting.terms.find(text):
            lacking = self._spelling.lacking(self._spelling.plain(source))
            is_read = has_letters(source) and not lacking
            new[source] = source if is_read else self._line.placeholder(target)
        return replaced(text, new)

    def _sentences(self, text: str) -> list[str]:
        """A line with a prefix stays whole, as nothing tells which sentences the prefix covers."""
        splits = self._decode.split_sentences and not self._prefix
        return split_sentences(text, self._setting.sources) if splits else [text]

    def _segmented(self, parts: Iterable[str], stage: Stage) -> Steps[Translations]:
        """Translates the segments of `parts` with `stage`, and joins the results."""
        segments = Segments.of(parts, self._line, self._decode.keep_symbols)
        found = yield from together(map(stage, segments.texts))
        return combined(found, segments.join, self._decode.samples)

    def _cased(self, text: str) -> Steps[Translations]:
        """Translates text in capitals in its usual casing, and puts the result into capitals."""
        usual = self._spelling.recased(text) if is_in_capitals(text) else text
        found = yield from self._fitted(usual)
        if usual == text:  # not in capitals, or rightly so, as an acronym is
            return found
        return [one.with_text(in_capitals(one.text, self._setting.target, text)) for one in found]

    def _fitted(self, text: str) -> Steps[Translations]:
        """Cuts a sentence that is too long for the model."""
        parts = self._cut(text)
        return self._segmented(parts, self._tagged) if len(parts) > 1 else self._tagged(text)

    def _tagged(self, text: str) -> Steps[Translations]:
        """Translates text with paired tags.

        If the model does not keep them, the text is translated without them, and each tagged phrase
        is translated alone to find where its tags belong.
        """
        if not tags.TAG.search(text):
            return (yield from self._carried(text))
        if not self._spelling.lacking("<>"):
            carrier = self._carrier(text)
            found = yield from self._attempt(text, carrier, carrier.written)
            if nested := [one for one in found if tags.keeps_nesting(one.text, text)]:
                return nested
        plain, elements = tags.parse(text)
        phrases = list(dict.fromkeys(tags.phrases(elements)))
        found, *alone = yield from together(map(self._carried, [plain, *phrases]))
        known = {phrase: own[0].text for phrase, own in zip(phrases, alone, strict=True)}
        return [one.with_text(tags.placed(one.text, elements, known)) for one in found]

    def _carried(self, text: str, prefix: str = "") -> Steps[Translations]:
        """Tries each kind of stand-in. If none survives, the spans are inserted afterwards."""
        carrier = self._carrier(text)
        if not carrier.carried:
            return (yield from self._ask(carrier.text, prefix, text))
        if not (prefix or has_letters(carrier.without_spans())):
            return [Translation(text)]
        for stand_ins in carrier.choices():
            if found := (yield from self._attempt(text, carrier, stand_ins, prefix)):
                return found
        found = yield from self._ask(carrier.without_spans(), prefix, text)
        targets = [target for term in self._setting.terms.find(text) for target in term.targets]
        return [one.with_text(carrier.inserted(one.text, prefix, targets)) for one in found]

    def _prefixed(self, text: str) -> Steps[Translations]:
        first, *rest = self._cut(text)
        parts = [self._carried(first.strip(), normalize(self._prefix))]
        parts += [self._segmented(rest, self._cased)] if rest else []
        return combined((yield from together(parts)), " ".join, self._decode.samples)

    def _attempt(
        self, masked: str, carrier: Carrier, stand_ins: list[str], prefix: str = ""
    ) -> Steps[Translations]:
        """The translations that kept all these stand-ins, with the spans back. May be empty."""
        text = carrier.filled(stand_ins)
        if stand_ins == carrier.written and not self._fits(text):
            return []
        found = yield from self._ask(text, carrier.filled_prefix(prefix, stand_ins), masked)
        outputs = ((one, carrier.emptied(one.text, stand_ins)) for one in found)
        return [one.with_text(output) for one, output in outputs if output]

    def _verbatim(self, text: str) -> Steps[Translations]:
        parts = [part.strip() for own in self._sentences(text) for part in self._cut(own)]
        segments = Segments(parts, [""] * (len(parts) + 1))
        first = self._ask(parts[0], self._prefix)
        found = yield from together([first, *map(self._ask, parts[1:])])
        return combined(found, segments.join, self._decode.samples)

    def _ask(self, text: str, prefix: str = "", masked: str = "") -> Steps[Translations]:
        """Terms are looked for in the `masked` text, so that none is found in a tag or a URL."""
        terms = self._setting.terms.find(masked or text)
        [found] = yield [Query(self.number, text, prefix, terms)]
        return found

    def _carrier(self, text: str) -> Carrier:
        text = self._spelling.plain(text)
        return Carrier(text, self._spelling.lacking(text), self._line.restored)

    def _cut(self, text: str) -> list[str]:
        parts = cut_to_fit(text, self._fits)
        self.is_long |= len(parts) > 1
        return parts

    def _fits(self, text: str) -> bool:
        room = self._setting.room
        return len(text.encode()) < room or len(self._spelling.encode(text)) <= room
