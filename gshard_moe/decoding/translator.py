"""Text in, text out. `translate`, `eval` and scoring during training all come through here."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from gshard_moe.cluster.processes import leader_first, require_same
from gshard_moe.config import Direction
from gshard_moe.data.files.lines import one_line_each
from gshard_moe.decoding.engine import Engine
from gshard_moe.decoding.ensemble import digests, load_ensemble
from gshard_moe.decoding.glossary import Glossary
from gshard_moe.decoding.lines import Line, LineTranslator, Task
from gshard_moe.decoding.routes import RouteTracer
from gshard_moe.decoding.scoring import PairScorer, pair_length
from gshard_moe.decoding.warnings import Warnings
from gshard_moe.errors import UserError
from gshard_moe.metrics.registry import require_metric
from gshard_moe.routing.stacks import routed_by
from gshard_moe.runs.model import TrainedModel
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.storage.paths import PathName
from gshard_moe.text.normalization import normalize
from gshard_moe.text.terms import TermIndex


class Hypothesis(NamedTuple):
    text: str
    score: float  # the log-probability over the length penalty, or with MBR the agreement


class Translator:
    """A trained model that translates.

    >>> Translator.load("runs/quickstart").translate(["vor 12 Tagen"], target_lang="en")
    """

    def __init__(
        self,
        model: TrainedModel,
        ensemble: Sequence[TrainedModel] = (),
        glossary: PathName | None = None,
    ) -> None:
        if not model.config.translates:
            raise UserError("This run holds a language model. Use `generate`.")
        self.model, self.vocabulary, self.decode = model, model.vocabulary, model.config.decode
        self.source_languages = {direction.source for direction in model.directions}
        self.ensemble, self.glossary = ensemble, self._read(glossary) if glossary else None
        self._warnings = Warnings(model)

    @classmethod
    def load(
        cls,
        workdir: PathName,
        step: str | int = "latest",
        *,
        mesh: MeshSizes = None,
        overrides: Sequence[str] = (),
        ensemble: Sequence[PathName] = (),
        glossary: PathName | None = None,
    ) -> Self:
        """Opens a run folder at the step `latest`, `best` or a number.

        `overrides` are as the flag `--set`, and the other keywords as the flags of their names.
        """
        model = TrainedModel.load(workdir, step, mesh, overrides=overrides)
        translator = cls(model, load_ensemble(model, ensemble, step), glossary)
        translator._warnings.is_detailed = True  # one that scores a test set warns in brief
        return translator

    def translate(
        self,
        sentences: Sequence[str],
        target_lang: str | None = None,
        source_lang: str | None = None,
        **options: Any,
    ) -> list[str]:
        """One line for each sentence. `options` override keys of the config's `decode`, or are:

        Args:
          tag: a source tag that the model was trained with.
          pivot: a language to translate through.
          glossary: a table of terms, or a dict from source terms to target terms.
          prefixes: for each sentence, the words that its translation must begin with, or "".
          first_line: the number of the first sentence, if these continue a longer text. Warnings
            and the draws of sampling go by it.
        """
        found = self.nbest(sentences, 1, target_lang, source_lang, **options)
        return [hypotheses[0].text for hypotheses in found]

    def nbest(
        self,
        sentences: Sequence[str],
        n: int,
        target_lang: str | None = None,
        source_lang: str | None = None,
        **options: Any,
    ) -> list[list[Hypothesis]]:
        """Up to `n` translations of each sentence, best first; or with sampling, `n` samples."""
        lines, task = self._lines(sentences, n, target_lang, source_lang, **options)
        return [_hypotheses(line, task) for line in lines]

    def nbest_with_routes(
        self,
        sentences: Sequence[str],
        n: int,
        target_lang: str | None = None,
        source_lang: str | None = None,
        **options: Any,
    ) -> list[tuple[list[Hypothesis], dict[str, Any]]]:
        """Like `nbest`, and adds the best translation's routes, as `--routes` writes them."""
        if self.model.config.model.num_experts == 1:
            raise UserError("This model is dense, so its tokens have no routes.")
        if options.get("pivot") is not None:
            raise UserError("Routes belong to one direction. Translate each half of a pivot alone.")
        lines, task = self._lines(sentences, n, target_lang, source_lang, **options)
        pairs = [reading.ids for line in lines for reading in line.readings]
        traced = iter(self.tracer(pairs, task.direction))
        found = []
        for line in lines:
            own = [next(traced) for _ in line.readings]
            routes = {
                side: [t for part in own for t in part[side]] for side in ("source", "target")
            }
            found.append((_hypotheses(line, task), routes))
        return found

    def score(
        self,
        sources: Sequence[str],
        targets: Sequence[str],
        target_lang: str | None = None,
        source_lang: str | None = None,
        *,
        tag: str | None = None,
        first_line: int = 1,
    ) -> list[float]:
        """The natural logarithm of each target's probability, given its source.

        It is a sum over the tokens and the end mark, with no length penalty. A pair that is far
        too long to read scores minus infinity. The other arguments are as for `translate`.
        """
        if self.ensemble:
            raise UserError("An ensemble only translates. Score with each model by itself.")
        sources = _listed(sources, "sentences")
        targets = _listed(targets, "targets", len(sources))
        if not self.decode.verbatim:
            sources, targets = list(map(normalize, sources)), list(map(normalize, targets))
        direction = self.direction(source_lang, target_lang)
        self._warnings.on_direction(direction)
        sides = self.vocabulary.encode_pairs(direction, sources, targets, tag)
        pairs = list(zip(*sides, strict=True))
        lengths = [pair_length(self.model, pair) for pair in pairs]
        self._warnings.on_pairs(lengths, first_line, self._scorer.longest)
        return self._scorer(pairs, direction)

    def check_languages(self, source: str | None, target: str | None) -> str:
        """Refuses languages that the model has not seen, and returns the target language."""
        if self.vocabulary.is_joined and "" in (source, target):
            raise UserError("A language cannot be empty. Give a code, such as de.")
        if source is not None:
            self.vocabulary.choose_source(source, self.source_languages)
        targets = {direction.target for direction in self.model.directions}
        if target is None and self.vocabulary.is_joined and len(targets) == 1:
            [target] = targets  # an LLM's vocabulary lists no languages
        return self.vocabulary.choose_language(target, "target_lang")

    @property
    def uses_source_language(self) -> bool:
        """Whether a sentence's translation can depend on the language that it is said to be in."""
        routes = any(own.config.model.routing.languages for own in (self.model, *self.ensemble))
        return routes or self.vocabulary.names_source or bool(self.glossary)

    def additions(self) -> dict[str, Any]:
        """Digests of the ensemble and the glossary, if there are any."""
        found = {"ensemble": digests(self.ensemble)} if self.ensemble else {}
        return found | ({"glossary": self.glossary.digest} if self.glossary else {})

    @functools.cached_property
    def engine(self) -> Engine:
        """A server sets its own, and its own `tracer`, before anything is translated."""
        return Engine(self.model, ensemble=self.ensemble)

    @functools.cached_property
    def _line_translator(self) -> LineTranslator:
        return LineTranslator(self.engine)

    @functools.cached_property
    def tracer(self) -> RouteTracer:
        return RouteTracer(self.model)

    @functools.cached_property
    def _scorer(self) -> PairScorer:
        return PairScorer(self.model)

    def direction(self, source: str | None, target: str | None) -> Direction:
        """Checks the languages, and fills in those that go without saying."""
        language = self.check_languages(source, target)
        source = self.vocabulary.choose_source(source, self.source_languages)
        configs = (own.config.model for own in (self.model, *self.ensemble))
        routes = {by for config in configs for by in routed_by(config).values()}
        if not source and "source_lang" in routes:
            raise UserError(
                "This model routes by the source's language, so give a source_lang. "
                f"Choose from: {', '.join(sorted(self.source_languages))}."
            )
        return Direction(source, language)

    def _read(self, glossary: PathName) -> Glossary:
        found = leader_first(lambda: Glossary(glossary, self.model.directions))
        require_same("glossaries", found.digest)
        return found

    def _terms(self, given: PathName | Mapping[str, str] | None, direction: Direction) -> TermIndex:
        if isinstance(given, Mapping):
            if not all(isinstance(term, str) for pair in given.items() for term in pair):
                raise UserError("In a glossary, each term and its translation are strings.")
            return TermIndex(given.items())
        if not (glossary := self._read(given) if given else self.glossary):
            return TermIndex()
        if not direction.source:
            raise UserError("A glossary's terms depend on the source's language. Give source_lang.")
        if given:
            glossary.require_any([direction])
        return glossary.index(direction)

    def _lines(
        self,
        sentences: Sequence[str],
        n: int,
        target_lang: str | None,
        source_lang: str | None,
        *,
        tag: str | None = None,
        pivot: str | None = None,
        glossary: PathName | Mapping[str, str] | None = None,
        prefixes: Sequence[str] | None = None,
        first_line: int = 1,
        **options: Any,
    ) -> tuple[list[Line], Task]:
        """The translated lines, and the task. With a pivot, that is the task of the second half."""
        sentences = _listed(sentences, "sentences")
        if prefixes is not None:
            prefixes = _listed(prefixes, "prefixes", len(sentences))
        decode = self.decode.updated(**options)
        if n < 1 or (n > decode.beam_size and not decode.samples):
            raise UserError(f"nbest must be from 1 to the beam size, {decode.beam_size}; got {n}.")
        direction = self.direction(source_lang, target_lang)
        task = Task(direction, decode, n, tag, first_line, self._terms(glossary, direction))
        require_metric(decode.mbr_metric)
        if pivot is not None and pivot not in direction:
            if glossary or self.glossary:
                raise UserError("A glossary serves one direction. Translate each half of a pivot.")
            into, onward = self.direction(source_lang, pivot), self.direction(pivot, target_lang)
            first = task._replace(direction=into, decode=decode.searching(), keep=1)
            halfway = self._translated(sentences, first)
            sentences = [line.translations[0].text for line in halfway]
            task = task._replace(direction=onward)
        return self._translated(sentences, task, prefixes), task

    def _translated(
        self, sentences: Sequence[str], task: Task, prefixes: Sequence[str] | None = None
    ) -> list[Line]:
        self._warnings.on_direction(task.direction)
        lines = self._line_translator(sentences, task, prefixes)
        self._warnings.on_lines(lines, task)
        return lines


def _hypotheses(line: Line, task: Task) -> list[Hypothesis]:
    """Samples that lost a placeholder are made up for by repeating the others."""
    found = [Hypothesis(one.text, one.score) for one in line.translations]
    if task.decode.samples and not task.decode.mbr and line.readings:
        return [found[i % len(found)] for i in range(task.keep)]
    return found


def _listed(texts: Sequence[str], name: str, count: int | None = None) -> list[str]:
    """Checks a list of texts, and makes each of them one line."""
    if isinstance(texts, str):
        raise UserError(f"Pass a list of {name}, not one string.")
    lines = one_line_each(texts)
    if count not in (None, len(lines)):
        raise UserError(f"Pass as many {name} as sentences; got {len(lines)} for {count}.")
    return lines
