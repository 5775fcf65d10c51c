"""Translating lines in one direction: the model's side of the steps in `gshard_moe.text`."""

import collections
import functools
import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gshard_moe.config import DecodeConfig, Direction
from gshard_moe.data.languages import base_language
from gshard_moe.decoding.engine import Engine
from gshard_moe.decoding.mbr import by_agreement
from gshard_moe.decoding.scoring import Pair
from gshard_moe.decoding.slots import Output, Request
from gshard_moe.decoding.term_tokens import code_switched, respelled, term_ids
from gshard_moe.errors import UserError
from gshard_moe.metrics.scores import Bleu
from gshard_moe.runs.model import TrainedModel
from gshard_moe.text.lines import LineSteps, Setting
from gshard_moe.text.sentences import has_letters
from gshard_moe.text.spelling import Spelling
from gshard_moe.text.steps import Query, Translation, Translations, together
from gshard_moe.text.terms import TermIndex

_RETRY_BEAMS = 4
_MBR_SAMPLING = {"top_k": 10, "temperature": 0.5}  # unless the user says how to sample
_BY_WORDS = "bleu", "ter"


class Task(NamedTuple):
    direction: Direction
    decode: DecodeConfig
    keep: int  # translations of each line
    tag: str | None
    first_line: int  # its number
    terms: TermIndex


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
    def __init__(self, engine: Engine) -> None:
        self._engine, self._model, self._vocabulary = engine, engine.model, engine.model.vocabulary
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
            terms=task.terms,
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
        framing = self._framing(task) - 1 if vocabulary.is_joined else 0
        requests = []
        for query, source in zip(queries, self._sources(texts, task), strict=True):
            [forced] = vocabulary.target_ids([query.prefix]) if query.prefix else [[]]
            stream = query.line, asked[query.line]
            requests.append(Request(source, task.direction, forced, stream, framing))
            asked[query.line] += 1

        outputs = self._engine(requests, first_pass(decode), decode.mbr or task.keep)
        found = list(map(self._translations, texts, requests, outputs))
        if not decode.verbatim:
            found = list(map(_filled, found))
        if decode.mbr:
            found = list(map(functools.partial(self._agreeing, task), texts, found))

        # The likeliest output can be none at all. Then the next best serves, or else the source.
        blank = [i for i, own in enumerate(found) if not own]
        again = self._engine([requests[i] for i in blank], second_pass(decode), _RETRY_BEAMS)
        for i, own in zip(blank, again, strict=True):
            others = _filled(self._translations(texts[i], requests[i], own))
            found[i] = others or [Translation(texts[i])]
        return [own[: task.keep] for own in self._with_terms(found, queries, requests, task)]

    def _sources(self, texts: Sequence[str], task: Task) -> Iterable[Sequence[int]]:
        read = texts if task.decode.verbatim else self._vocabulary.normalized(texts)
        return self._vocabulary.framed_sources(task.direction, read, task.tag)

    def _agreeing(self, task: Task, source: str, samples: Translations) -> Translations:
        metric, tokenizers = task.decode.mbr_metric, self._model.config.eval.tokenizers
        texts = [sample.text for sample in samples] if metric in _BY_WORDS else []
        bleu = Bleu(task.direction.target, tokenizers, texts, by_sentence=True)
        return samples and by_agreement(source, samples, metric, bleu)

    def _with_terms(
        self,
        found: Sequence[Translations],
        queries: Sequence[Query],
        requests: Sequence[Request],
        task: Task,
    ) -> list[Translations]:
        """Drops the translations that lack a term. If the best does, a second search is made."""
        vocabulary, decode = self._vocabulary, task.decode
        kept = [
            [one for one in own if all(term.is_in(one.text) for term in query.terms)]
            for own, query in zip(found, queries, strict=True)
        ]
        failed = [
            i
            for i, own in enumerate(kept)
            if not (own and (decode.samples or own[0] is found[i][0]))
        ]
        asked = [self._second_request(requests[i], queries[i], found[i][0], task) for i in failed]
        outputs = self._engine(asked, second_pass(decode))
        for i, request, own in zip(failed, asked, outputs, strict=True):
            [best] = self._translations(queries[i].text, request, own)
            for term in queries[i].terms:
                best = best.with_text(respelled(vocabulary, best.text, term))
            others = [one for one in kept[i] if one.text != best.text and one.score <= best.score]
            kept[i] = [best, *others] if math.isfinite(best.score) else kept[i] or found[i]
        return kept

    def _second_request(
        self, first: Request, query: Query, attempt: Translation, task: Task
    ) -> Request:
        text = code_switched(self._vocabulary, query.text, query.terms, attempt.text)
        [source] = self._sources([text], task)
        terms = [term_ids(self._vocabulary, term) for term in query.terms]
        return first._replace(source=source, terms=terms)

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


def first_pass(decode: DecodeConfig) -> DecodeConfig:
    """The settings with which the engine is asked."""
    own = decode.updated(mbr=None)
    return own.updated(**_MBR_SAMPLING) if decode.mbr and not own.samples else own


def second_pass(decode: DecodeConfig) -> DecodeConfig:
    return decode.searching(beam_size=max(decode.beam_size, _RETRY_BEAMS))


def _filled(translations: Translations) -> Translations:
    return [one for one in translations if one.text]
