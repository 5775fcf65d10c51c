"""Translating lines in one direction: the model's side of the steps in `gshard_moe.text`."""

import collections
import functools
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from gshard_moe.config import DecodeConfig, Direction
from gshard_moe.data.languages import base_language
from gshard_moe.decoding.engine import Engine
from gshard_moe.decoding.scoring import Pair
from gshard_moe.decoding.slots import Output, Request
from gshard_moe.errors import UserError
from gshard_moe.runs.model import TrainedModel
from gshard_moe.text.lines import LineSteps, Setting
from gshard_moe.text.sentences import has_letters
from gshard_moe.text.spelling import Spelling
from gshard_moe.text.steps import Query, Translation, Translations, together

_RETRY_BEAMS = 4


class Task(NamedTuple):
    direction: Direction
    decode: DecodeConfig
    keep: int  # translations of each line
    tag: str | None
    first_line: int  # its number


class Reading(NamedTuple):
    """What the model read and wrote for one part of a line."""

    source: str
    target: str
    ids: Pair
    is_cut: bool  # by the length limit


class Line(NamedTuple):
    number: int
    translations: Translations
    is_long: bool  # so that it had to be cut

    @property
    def readings(self) -> tuple[Reading, ...]:
        """The readings that make up the first translation."""
        return self.translations[0].readings


class LineTranslator:
    def __init__(self, model: TrainedModel) -> None:
        self._model, self._vocabulary = model, model.vocabulary
        self._engine = Engine(model)
        self._spelling = Spelling(self._encode, self._has)

    def __call__(
        self, texts: Sequence[str], task: Task, prefixes: Sequence[str] | None = None
    ) -> list[Line]:
        if prefixes:
            self._check_prefixes(prefixes, task.first_line)
        setting = self._setting(task)
        numbered = enumerate(
            zip(texts, prefixes or [""] * len(texts), strict=True), task.first_line
        )
        lines = [LineSteps(number, text, prefix, setting) for number, (text, prefix) in numbered]
        steps = together(line() for line in lines)
        asked: collections.Counter[int] = collections.Counter()
        answers: Any = None
        try:
            while True:
                answers = self._answers(steps.send(answers), task, asked)
        except StopIteration as stopped:
            found = zip(lines, stopped.value, strict=True)
            return [Line(line.number, translations, line.is_long) for line, translations in found]

    def _setting(self, task: Task) -> Setting:
        direction, decode = task.direction, task.decode
        if not self._reads_words:
            decode = decode.updated(keep_symbols=False)
        room = self._model.config.data.row_length - self._framing(task)
        if self._vocabulary.is_joined and (room := room // 2) < 1:  # the rest is for the target
            raise UserError("data.prompt leaves no room for a source. Raise data.row_length.")
        return Setting(
            decode=decode,
            spelling=self._spelling,
            room=room,
            sources=source_languages(self._model, direction),
            target=base_language(direction.target),
        )

    def _framing(self, task: Task) -> int:
        """The tokens that the model reads besides a source's own."""
        return len(self._vocabulary.framed_sources(task.direction, [""], task.tag).token_T)

    def _answers(
        self, queries: Sequence[Query], task: Task, asked: collections.Counter[int]
    ) -> list[Translations]:
        """`asked` counts each line's queries, so that each has draws of its own."""
        vocabulary, decode = self._vocabulary, task.decode
        texts = [query.text for query in queries]
        read = texts if decode.verbatim else vocabulary.normalized(texts)
        sources = vocabulary.framed_sources(task.direction, read, task.tag)
        framing = self._framing(task) - 1 if vocabulary.is_joined else 0
        requests = []
        for query, source in zip(queries, sources, strict=True):
            [forced] = vocabulary.target_ids([query.prefix]) if query.prefix else [[]]
            stream = query.line, asked[query.line]
            requests.append(Request(source, task.direction, forced, stream, framing))
            asked[query.line] += 1

        outputs = self._engine(requests, decode, task.keep)
        found = list(map(self._translations, texts, requests, outputs))
        if decode.verbatim:
            return found
        found = [_filled(own) for own in found]
        # The likeliest output can be none at all. Then the next best serves, or else the source.
        blank = [i for i, own in enumerate(found) if not own]
        search = decode.updated(beam_size=_RETRY_BEAMS, temperature=None, top_k=None, top_p=None)
        again = self._engine([requests[i] for i in blank], search, _RETRY_BEAMS)
        for i, own in zip(blank, again, strict=True):
            others = _filled(self._translations(texts[i], requests[i], own))
            found[i] = others[: task.keep] or [Translation(texts[i])]
        return found

    def _translations(self, text: str, request: Request, outputs: Sequence[Output]) -> Translations:
        found = []
        for ids, score, is_cut in outputs:
            target = self._vocabulary.decode_target(ids)
            pair = request.source, [*ids, self._vocabulary.ends[1]]
            found.append(Translation(target, score, (Reading(text, target, pair, is_cut),)))
        return found

    def _encode(self, text: str) -> list[int]:
        return self._vocabulary.source.ragged([text]).token_T.tolist()

    def _has(self, character: str) -> bool:
        """Whether the model can read a character."""
        pieces, ids = self._vocabulary.source, self._encode(character)
        category = unicodedata.category(character)
        is_symbol = category.startswith("S") or category == "No"
        if not self._spare_ids.isdisjoint(ids):
            is_in_bytes = set(pieces.textless()).isdisjoint(ids)
            return is_in_bytes and not is_symbol and self._reads_bytes
        # A tokenizer's own normalisation would read 10² as 102.
        return not is_symbol or pieces.decode(ids) == character

    @functools.cached_property
    def _spare_ids(self) -> set[int]:
        return set(self._vocabulary.source.byte_ids())

    @functools.cached_property
    def _reads_bytes(self) -> bool:
        return self._vocabulary.reads_bytes

    @functools.cached_property
    def _reads_words(self) -> bool:
        """False for a model of a task with numbers, whose input never has letters."""
        pieces = self._vocabulary.source
        ordinary = set(range(pieces.size)) - self._spare_ids - set(pieces.textless())
        return self._reads_bytes or any(has_letters(pieces.piece(i)) for i in ordinary)

    def _check_prefixes(self, prefixes: Sequence[str], first_line: int) -> None:
        longest = self._model.config.data.row_length
        for number, ids in enumerate(self._vocabulary.target.ragged(prefixes), first_line):
            if len(ids) > longest:
                raise UserError(
                    f"The prefix of line {number} has over {longest} tokens, the most that this "
                    "model was trained on. Shorten it."
                )


def source_languages(model: TrainedModel, direction: Direction) -> set[str]:
    """The languages that a line may be in, as `split_sentences` takes them."""
    trained = (d.source for d in model.directions if d.target == direction.target)
    return set(map(base_language, [direction.source] if direction.source else trained))


def _filled(translations: Translations) -> Translations:
    return [one for one in translations if one.text]
