"""Checkpoints, of one run or of several, on the same held-out text."""

import itertools
import logging
import os
import string
from collections.abc import Iterator, Sequence
from typing import Any

from gshard_moe.config import Config, changed_keys
from gshard_moe.errors import UserError, first_few
from gshard_moe.evaluation.evaluate import Checkpoint, Evaluation, Scored, ScoredSet
from gshard_moe.evaluation.gains import add_gains, resampled
from gshard_moe.evaluation.held_out import set_names
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import Record, run_and_step
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.storage.paths import PathName

log = logging.getLogger(__name__)


def compare(
    run_a: PathName,
    run_b: PathName | Sequence[PathName],
    split: str = "test",
    step: str | int | Sequence[str | int] = "latest",
    *,
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
    spbleu_model: PathName | None = None,
) -> Any:
    """Scores runs on the same text, and returns what `compare --json` prints.

    Each is a run folder, or one checkpoint's folder in it, and `run_b` may be a list of them.
    `step` is `latest`, `best` or a number, or one for each run. The result has all `runs` as
    `evaluate` scores them, the later ones with their `gain` in BLEU over A and its 95% `interval`.
    B's are also at the top. With several test sets, it is a list.
    """
    runs = [run_a, *([run_b] if isinstance(run_b, str | os.PathLike) else run_b)]
    steps = [step] * len(runs) if isinstance(step, str | int) else list(step)
    if len(runs) < 2:
        raise UserError("Give at least two runs to compare.")
    if len(steps) != len(runs) or "all" in steps:
        raise UserError("--step is latest, best or a number, or one for each run, as in 200,best.")
    opened = [_open(run, own, mesh, overrides) for run, own in zip(runs, steps, strict=True)]
    (model_a, checkpoint_a), *others = opened
    names = set_names(model_a.config, split)
    a = Evaluation(model_a, names, spbleu_model)
    evaluations = {model_a.record.path: a}  # the checkpoints of a run share its programs
    for letter, (model, checkpoint) in zip(letters(1), others, strict=False):
        if checkpoint.digest == checkpoint_a.digest:
            log.warning("A and %s have the same weights. --step names a step for each.", letter)
        _require_same_sets(names, set_names(model.config, split), letter)
        if model.record.path not in evaluations:
            evaluations[model.record.path] = own = Evaluation(model, names, spbleu_model)
            for set_a, set_b in zip(a.sets, own.sets, strict=True):
                _require_same_text(set_a, set_b)
        _warn_of_other_decoding(model_a.config, model.config, letter)

    scored = []
    for model, checkpoint in opened:
        evaluation = evaluations[model.record.path]
        scored.append(evaluation.score(checkpoint, reuse=True))
        evaluation.model.weights = None  # two models may not fit in memory
    results = list(map(_compared, a.sets, *scored))
    return results if len(results) > 1 else results[0]


def letters(start: int = 0) -> Iterator[str]:
    """The names of the runs: A to Z, and then 27 and so on."""
    return itertools.chain(string.ascii_uppercase[start:], map(str, itertools.count(27)))


def _open(
    name: PathName, step: str | int, mesh: MeshSizes, overrides: Sequence[str]
) -> tuple[TrainedModel, Checkpoint]:
    path, step = run_and_step(name, step)
    if not (record := Record.find(path)):
        raise UserError(f"{path} holds no run. Give a run's folder, or RUN/checkpoints/STEP.")
    if not record.config.translates:
        raise UserError(f"{path} holds a language model, and `compare` compares BLEU. Use `eval`.")
    [checkpoint] = Checkpoint.select(record, step)
    return TrainedModel.of(record, record.config_with(overrides), mesh), checkpoint


def _require_same_sets(names_a: Sequence[str], names_b: Sequence[str], letter: str) -> None:
    if set(names_a) != set(names_b):
        raise UserError(
            f"The runs have different test sets: {first_few(names_a)} in A, and "
            f"{first_few(names_b)} in {letter}. Name one that all have with --split, or give one "
            "with --set data.test='PATH.{lang}'."
        )


def _require_same_text(a: ScoredSet, b: ScoredSet) -> None:
    """Refuses two sets that differ in their text, or in how it is scored."""
    lines_a, lines_b = a.held_out.lines, b.held_out.lines
    if alone := sorted(map(str, lines_a.keys() ^ lines_b.keys())):
        shared = ", ".join(str(direction) for direction in lines_a if direction in lines_b)
        remedy = "They share none. Name some with --set data.directions."
        if shared:
            remedy = f"To compare those that they share, add --set data.directions='[{shared}]'."
        raise UserError(
            f"Only one of the runs has {first_few(alone)} in its {a.name} set. {remedy}"
        )
    if other := [str(d) for d in lines_a if lines_a[d] != lines_b[d]]:
        key = "dev" if a.name == "dev" else "test"
        raise UserError(
            f"The {a.name} sets of the runs hold different text for {first_few(other)}. "
            f"Score both on the same files, with --set data.{key}='PATH.{{lang}}'."
        )
    for language, scorer in a.held_out.scorers.items():
        first, second = scorer.tokenizer, b.held_out.scorers[language].tokenizer
        if first != second:
            raise UserError(
                f"The runs tokenize '{language}' differently for BLEU: {first} and {second}. "
                f"Choose one, as with --set eval.tokenizers.{language}={first}."
            )


def _warn_of_other_decoding(a: Config, b: Config, letter: str) -> None:
    for key, values in changed_keys(a, b).items():
        if key.startswith("decode.") and key != "decode.batch_size":
            log.warning("%s is %s in A and %s in %s. --set gives all one.", key, *values, letter)


def _compared(own: ScoredSet, a: Scored, *others: Scored) -> dict[str, Any]:
    samples_a = resampled(own.held_out, a.measurements)
    for b in others:
        add_gains(b.summary, resampled(own.held_out, b.measurements), a.summary, samples_a)
    overall = {key: others[0].summary[key] for key in ("split", "name", "gain", "interval")}
    return overall | {"runs": [x.summary for x in (a, *others)]}
