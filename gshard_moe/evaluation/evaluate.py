"""Scoring a run's checkpoints, and saving what they wrote under `eval/`."""

import contextlib
import functools
import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from etils import epath

from gshard_moe.cluster.processes import is_leader, leader_first, on_leader, require_same
from gshard_moe.config import Config, Direction
from gshard_moe.data.corpus.discovery import expand
from gshard_moe.data.prepared.folder import held_out_text
from gshard_moe.decoding import Translator
from gshard_moe.decoding.ensemble import load_ensemble
from gshard_moe.errors import UserError
from gshard_moe.evaluation.held_out import (
    HeldOut,
    Measurements,
    Translations,
    decode_settings,
    set_names,
    with_only,
)
from gshard_moe.evaluation.likelihood import Likelihood
from gshard_moe.evaluation.summary import Summarizer
from gshard_moe.metrics.scores import SpBleu
from gshard_moe.runs.checkpoints import Checkpoints
from gshard_moe.runs.model import Removed, TrainedModel
from gshard_moe.runs.record import EVAL, Record, changes_as_json
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.storage.cache import json_digest
from gshard_moe.storage.paths import PathName
from gshard_moe.storage.writes import write_file, write_json

log = logging.getLogger(__name__)

_SAMPLES = 6
_SCORES = "scores.json"


def evaluate(
    workdir: PathName,
    split: str = "test",
    step: str | int = "latest",
    *,
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
    spbleu_model: PathName | None = None,
    glossary: PathName | None = None,
    ensemble: Sequence[PathName] = (),
) -> Any:
    """Scores a checkpoint, and returns what `eval --json` prints.

    `split` is `dev`, `test` or the name of a test set, and `step` is `latest`, `best`, `all` or a
    number. The result is a dict, or a list of them for `all` or for several test sets.
    `spbleu_model` names a SentencePiece model, with which spBLEU is given too. `glossary` and
    `ensemble` are as for `Translator.load`.
    """
    record = Record.open(workdir)
    model = TrainedModel.of(record, record.config_with(overrides, step), mesh)
    others = load_ensemble(model, ensemble, step)
    evaluation = Evaluation(model, set_names(model.config, split), spbleu_model, others, glossary)
    by_step = []
    for checkpoint in Checkpoint.select(record, step):
        try:
            by_step.append([scored.summary for scored in evaluation.score(checkpoint)])
        except Removed as error:
            if step != "all":
                raise
            log.warning("%s", error)
    summaries = [summary for of_set in zip(*by_step, strict=True) for summary in of_set]
    return summaries if step == "all" or len(summaries) > 1 else summaries[0]


class Checkpoint(NamedTuple):
    """What is read ahead of scoring, as the trainer may remove the folder meanwhile."""

    step: int
    digest: str  # a step that is trained again has other weights
    info: dict[str, Any]

    @classmethod
    def read(cls, checkpoints: Checkpoints, step: int) -> Self:
        return cls(step, checkpoints.digest(step), checkpoints.info(step))

    @classmethod
    def select(cls, record: Record, which: str | int) -> list[Self]:
        """The checkpoints that `latest`, `best`, `all` or a number stands for."""
        stored = record.checkpoints
        found = on_leader(lambda: [cls.read(stored, step) for step in stored.select(which)])
        return list(map(cls._make, found))


class Scored(NamedTuple):
    summary: dict[str, Any]  # what `eval --json` prints
    translations: Translations
    measurements: Measurements


class Evaluation:
    """A run on the sets with these `names`. It compiles once, and loads weights only if need be."""

    def __init__(
        self,
        model: TrainedModel,
        names: Sequence[str],
        spbleu_model: PathName | None = None,
        ensemble: Sequence[TrainedModel] = (),
        glossary: PathName | None = None,
    ) -> None:
        if (spbleu_model or ensemble or glossary) and not model.config.translates:
            raise UserError("A language model has no spBLEU, glossary or ensemble. Leave that out.")
        self._translator = (
            Translator(model, ensemble, glossary) if model.config.translates else None
        )
        self._spbleu = SpBleu(spbleu_model) if spbleu_model else None
        self.model = model
        self.sets = [ScoredSet(model, name, self._spbleu, self._translator) for name in names]
        self._loaded: Checkpoint | None = None

    def score(self, checkpoint: Checkpoint, reuse: bool = False) -> list[Scored]:
        """Scores each set. With `reuse`, results of the same weights, text and settings serve."""
        score = self._bleu if self.model.config.translates else self._perplexity
        return [score(own, checkpoint, reuse) for own in self.sets]

    def load(self, checkpoint: Checkpoint) -> None:
        """Gives the model these weights."""
        if self.model.weights is None or checkpoint != self._loaded:
            self.model.restore(checkpoint.step)
            self._loaded = checkpoint

    @functools.cached_property
    def _likelihood(self) -> Likelihood:
        return Likelihood(self.model)

    def _perplexity(self, own: "ScoredSet", checkpoint: Checkpoint, reuse: bool) -> Scored:
        saved = own.saved(checkpoint)
        if scores := reuse and on_leader(saved.scores):
            return Scored(scores | own.heading(checkpoint), {}, {})
        self.load(checkpoint)
        summary = own.heading(checkpoint) | self._likelihood.perplexities(own.held_out.lines)
        saved.write(summary, {})
        return Scored(summary, {}, {})

    def _bleu(self, own: "ScoredSet", checkpoint: Checkpoint, reuse: bool) -> Scored:
        assert self._translator
        saved, held_out = own.saved(checkpoint), own.held_out
        if found := reuse and on_leader(lambda: saved.translations(held_out)):
            translations = dict(zip(held_out.lines, found, strict=True))
        else:
            on_leader(lambda: saved.folder.parents[1].mkdir(exist_ok=True))  # fails if read-only
            self.load(checkpoint)
            log.info("Translating the %s set with checkpoint %d", own.name, checkpoint.step)
            translations = held_out.translate(self._translator)
        scores, measurements = own.summarize(translations)
        summary = own.heading(checkpoint) | scores
        summary["samples"] = held_out.samples(translations, _SAMPLES)
        for direction in translations:
            summary["directions"][str(direction)]["hypotheses"] = str(saved.path(direction))
        if not found or self._spbleu or on_leader(lambda: saved.lacks(self.model.config)):
            saved.write(summary, {} if found else translations)
        return Scored(summary, translations, measurements)


class ScoredSet:
    """A held-out set, whose `name` is as `set_names` gives it, and the settings for scoring it."""

    def __init__(
        self, model: TrainedModel, name: str, spbleu: SpBleu | None, translator: Translator | None
    ) -> None:
        self.name, self._split = name, "dev" if name == "dev" else "test"
        self._workdir = model.record.path
        stored, config = with_only(model.record.config, name), with_only(model.config, name)
        self.held_out = _held_out(model, config, self._split)
        additions = translator.additions() if translator else {}
        if glossary := translator.glossary if translator else None:
            glossary.require_any(self.held_out.lines)
        self.summarize = Summarizer(model, self.held_out, spbleu, glossary)
        overrides = {key: new for key, (_, new) in changes_as_json(stored, config).items()}
        self._measured = self.held_out.measure(config, **additions) | {"overrides": overrides}
        self._settings = _settings_digest(config, self._split, **additions)
        if name not in ("dev", "test") and not stored.data.test:  # a new set has its own name
            stored = stored.updated(data=stored.data.updated(test=config.data.test))
        self._is_usual = self._settings == _settings_digest(stored, self._split)

    def heading(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """What a score says of itself."""
        step = checkpoint.step
        origin = {"workdir": str(self._workdir), "step": step, "digest": checkpoint.digest}
        measured = {"checkpoint": origin, **self._measured}
        return {"step": step, "split": self._split, "name": self.name, "measured": measured}

    def saved(self, checkpoint: Checkpoint) -> "_Saved":
        folder = self._workdir / EVAL / str(checkpoint.step)
        inputs = json_digest([checkpoint.info, list(self.held_out.lines.items()), self._settings])
        return _Saved(folder / on_leader(lambda: self._label(folder)), inputs)

    def _label(self, folder: epath.Path) -> str:
        """Results for other files or settings are kept apart from the usual ones."""
        is_free = True
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            earlier = json.loads((folder / self.name / _SCORES).read_bytes())["measured"]
            is_free = earlier["overrides"].get("data.test") == self._measured["overrides"].get(
                "data.test"
            )
        return self.name if self._is_usual and is_free else f"{self.name}-{self._settings[:8]}"


class _Saved(NamedTuple):
    """The results of one checkpoint on one set. They are read only if made from these `inputs`."""

    folder: epath.Path
    inputs: str

    def path(self, direction: Direction) -> epath.Path:
        return self.folder / f"{direction.source}.{direction.target}.txt"

    def scores(self) -> dict[str, Any] | None:
        try:
            scores = json.loads((self.folder / _SCORES).read_bytes())
            return scores if scores.pop("inputs") == self.inputs else None
        except (FileNotFoundError, ValueError, KeyError):
            return None

    def lacks(self, config: Config) -> bool:
        """Whether the config asks for a metric that the scores do not hold."""
        scores = self.scores() or {}
        return any(f"mean_{name}" not in scores for name in config.eval.computed())

    def translations(self, held_out: HeldOut) -> list[list[str]] | None:
        if not self.scores():
            return None
        try:
            texts = [self.path(direction).read_bytes().decode() for direction in held_out.lines]
        except (FileNotFoundError, ValueError):
            return None
        found = [text.split("\n")[:-1] for text in texts]
        is_whole = list(map(len, found)) == list(map(len, held_out.lines.values()))
        return found if is_whole else None

    def write(self, summary: dict[str, Any], translations: Translations) -> None:
        if not is_leader():
            return
        if translations:
            (self.folder / _SCORES).unlink(missing_ok=True)  # it vouches for the other files
        for direction, lines in translations.items():
            write_file(self.path(direction), "".join(f"{line}\n" for line in lines).encode())
        write_json(self.folder / _SCORES, summary | {"inputs": self.inputs})


def _held_out(model: TrainedModel, config: Config, split: str) -> HeldOut:
    corpus = leader_first(lambda: held_out_text(config.data, split, model.directions))
    if not config.data.directions:  # as in a model that was imported
        raise UserError("This run has no directions. Add --set data.directions=en-de, say.")
    if not corpus:
        raise UserError(f"This run has no {split} set. Add --set data.{split}='PATH.{{lang}}'.")
    wanted = set(expand(config.data.directions, model.directions))
    if missing := wanted - {bitext.direction for bitext in corpus}:
        names = ", ".join(sorted(map(str, missing)))
        log.warning("data.%s has no text for %s, so the means leave that out.", split, names)
    held_out = HeldOut(corpus, config.eval)
    require_same("text", list(held_out.lines.values()))
    return held_out


def _settings_digest(config: Config, split: str, **additions: Any) -> str:
    """Tells apart the results of one checkpoint on one split."""
    data = {"directions", "row_length", split}
    keys: Any = {"data": data, "eval": {"tokenizers"}, "model": True}
    if config.data.prompt is not None:
        data.add("prompt")
    decode = decode_settings(config.decode) | additions
    return json_digest([config.model_dump(mode="json", include=keys), decode])
