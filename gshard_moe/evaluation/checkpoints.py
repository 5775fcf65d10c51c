"""Scoring a run's checkpoints, and saving what they wrote under `eval/`."""

import contextlib
import hashlib
import json
import logging
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath

from gshard_moe.cluster.processes import is_leader, leader_first, on_leader, require_same
from gshard_moe.config import Config, Direction
from gshard_moe.config.paths import PathName
from gshard_moe.data.corpus.finding import expand, held_out_corpus
from gshard_moe.decoding import Translator
from gshard_moe.errors import UserError
from gshard_moe.evaluation.held_out import TIERS, HeldOut, Translations, mean_bleu, resource_tiers
from gshard_moe.evaluation.likelihood import Likelihood
from gshard_moe.evaluation.sets import set_names, with_only
from gshard_moe.runs.checkpoints import Checkpoints
from gshard_moe.runs.files import write_file, write_json
from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.history import flattened
from gshard_moe.runs.trained import TrainedModel
from gshard_moe.sharding.mesh import MeshSizes

log = logging.getLogger(__name__)

_SAMPLES = 6


def evaluate(
    workdir: PathName,
    split: str = "test",
    step: str | int = "latest",
    *,
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
) -> Any:
    """Scores a checkpoint, and returns what `eval --json` prints.

    `split` is `dev`, `test` or the name of a test set, and `step` is `latest`, `best`, `all` or a
    number. The result is a dict, or a list of them for `all` or for several test sets.
    """
    run = RunFolder(workdir)
    config = run.config(overrides)
    sets = [Evaluation(run, config, name, mesh) for name in set_names(config, split)]
    steps, summaries = sets[0].steps(step), []
    while sets:  # each lets go of its model before the next loads one
        evaluation = sets.pop(0)
        summaries += [evaluation.score(number).summary for number in steps]
    return summaries if step == "all" or len(summaries) > 1 else summaries[0]


class Scored(NamedTuple):
    summary: dict[str, Any]  # what `eval --json` prints
    translations: Translations


class Evaluation:
    """One run on one held-out set, whose `name` is as `set_names` gives it."""

    def __init__(self, run: RunFolder, config: Config, name: str, mesh: MeshSizes) -> None:
        split = "dev" if name == "dev" else "test"
        stored, config = with_only(run.config(), name), with_only(config, name)
        self._run, self._config, self._split, self._mesh = run, config, split, mesh
        self._name = name
        self._sizes, self._checkpoints = run.directions(), Checkpoints(run.checkpoints)
        corpus = leader_first(lambda: held_out_corpus(config.data, split, self._sizes))
        if not config.data.directions:  # as in a model that was imported
            raise UserError("This run has no directions. Add --set data.directions=en-de, say.")
        if not corpus:
            raise UserError(f"This run has no {split} set. Add --set data.{split}='PATH.{{lang}}'.")
        wanted = set(expand(config.data.directions, self._sizes))
        if missing := wanted - {bitext.direction for bitext in corpus}:
            names = ", ".join(sorted(map(str, missing)))
            log.warning("data.%s has no text for %s, so the means leave that out.", split, names)
        self.held_out = HeldOut(corpus, config.eval)
        require_same("text", list(self.held_out.lines.values()))
        old, new = flattened(stored), flattened(config)
        overrides = {key: value for key, value in new.items() if value != old[key]}
        self._measured = self.held_out.measure(config) | {"overrides": overrides}
        self._settings = _settings(config, split)
        if name not in ("dev", "test") and not stored.data.test:  # a new set has its own name
            stored = stored.updated(data=stored.data.updated(test=config.data.test))
        self._is_usual = self._settings == _settings(stored, split)
        self._model: TrainedModel | None = None
        self._likelihood: Likelihood | None = None
        self._translator: Translator | None = None

    def steps(self, which: str | int) -> list[int]:
        return on_leader(lambda: self._checkpoints.select(which))

    def model(self, step: int) -> TrainedModel:
        self._model = self._model or TrainedModel.load(self._run, step, self._mesh, self._config)
        self._model.restore(self._run, step)
        return self._model

    def score(self, step: int, reuse: bool = False) -> Scored:
        """With `reuse`, saved translations serve if weights, text and settings are the same."""
        folder = self._run.path / "eval" / str(step) / on_leader(lambda: self._label(step))
        if self._config.model.encoder_layers:
            return self._score_translations(step, folder, reuse)
        model = self.model(step)
        self._likelihood = self._likelihood or Likelihood(model)
        figures = self._likelihood.perplexities(self.held_out.lines)
        summary = self._heading(step) | figures
        if is_leader():
            write_json(folder / "scores.json", summary)
        return Scored(summary, {})

    def samples(self, translations: Translations, count: int) -> list[dict[str, str]]:
        """Lines that are evenly spread over the whole set, whatever their quality."""
        lines = [
            {"direction": str(d), "source": line[0], "hypothesis": text, "reference": line[1]}
            for d, own in self.held_out.lines.items()
            for line, text in zip(own, translations[d], strict=True)
        ]
        return lines[:: -(-len(lines) // count)]

    def _label(self, step: int) -> str:
        """Results for other files or settings are kept apart from the usual ones."""
        path = self._run.path / "eval" / str(step) / self._name / "scores.json"
        is_free = True
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            earlier = json.loads(path.read_bytes())["measured"]["overrides"].get("data.test")
            is_free = earlier == self._measured["overrides"].get("data.test")
        return self._name if self._is_usual and is_free else f"{self._name}-{self._settings[:8]}"

    def _heading(self, step: int) -> dict[str, Any]:
        """What a score says of itself."""
        digest = on_leader(lambda: self._checkpoints.digest(step))
        checkpoint = {"workdir": str(self._run.path), "step": step, "digest": digest}
        measured = {"checkpoint": checkpoint, **self._measured}
        return {"step": step, "split": self._split, "name": self._name, "measured": measured}

    def _score_translations(self, step: int, folder: epath.Path, reuse: bool) -> Scored:
        inputs = [self._checkpoints.info(step), list(self.held_out.lines.items()), self._settings]
        digest = _digest(inputs)
        saved = reuse and on_leader(lambda: self._saved(folder, digest))
        if saved:
            translations = dict(zip(self.held_out.lines, saved, strict=True))
        else:
            on_leader(lambda: folder.parents[1].mkdir(exist_ok=True))  # fails now if read-only
            log.info("Translating the %s set with checkpoint %d", self._name, step)
            model = self.model(step)
            self._translator = self._translator or Translator(model)
            translations = self.held_out.translate(self._translator)
        summary = self._heading(step) | self._summarize(translations, folder)
        if is_leader() and not saved:
            (folder / "scores.json").unlink(missing_ok=True)  # it vouches for the other files
            for direction, lines in translations.items():
                write_file(_path(folder, direction), "".join(f"{x}\n" for x in lines).encode())
            write_json(folder / "scores.json", summary | {"inputs": digest})
        return Scored(summary, translations)

    def _saved(self, folder: epath.Path, digest: str) -> list[list[str]] | None:
        try:
            if json.loads((folder / "scores.json").read_bytes())["inputs"] != digest:
                return None
            texts = [_path(folder, d).read_bytes().decode() for d in self.held_out.lines]
        except (FileNotFoundError, ValueError, KeyError):
            return None
        found = [text.split("\n")[:-1] for text in texts]
        whole = list(map(len, found)) == list(map(len, self.held_out.lines.values()))
        return found if whole else None

    def _summarize(self, translations: Translations, folder: epath.Path) -> dict[str, Any]:
        scores, tier_of, tiers = self.held_out.score(translations), resource_tiers(self._sizes), {}
        for tier in TIERS:
            if own := [score for d, score in scores.items() if tier_of.get(d) == tier]:
                tiers[tier] = {
                    "directions": len(own),
                    "bleu": statistics.fmean(score.bleu for score in own),
                    "chrf": statistics.fmean(score.chrf for score in own),
                }
        directions = {
            str(direction): {
                **score._asdict(),
                "sentences": len(translations[direction]),
                "hypotheses": str(_path(folder, direction)),
                "train_pairs": self._sizes.get(direction, 0),
                "tier": tier_of.get(direction),
                **self.held_out.faults(direction, translations[direction]),
            }
            for direction, score in scores.items()
        }
        return {
            "mean_bleu": mean_bleu(scores),
            "mean_chrf": statistics.fmean(score.chrf for score in scores.values()),
            "tiers": tiers,
            "directions": directions,
            "samples": self.samples(translations, _SAMPLES),
        }


def _settings(config: Config, split: str) -> str:
    data, decode = config.data, config.decode.updated(batch_size=1)
    sources = [data.directions, data.row_length, getattr(data, split)]
    return _digest([*sources, decode, config.eval, config.model])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=dict).encode()).hexdigest()


def _path(folder: epath.Path, direction: Direction) -> epath.Path:
    return folder / f"{direction.source}.{direction.target}.txt"
