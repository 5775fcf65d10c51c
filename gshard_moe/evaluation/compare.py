"""Two checkpoints, of one run or of two, on the same held-out text."""

import logging
from collections.abc import Sequence
from typing import Any

from gshard_moe.config import Config, changed_keys
from gshard_moe.errors import UserError, first_few
from gshard_moe.evaluation.evaluate import Checkpoint, Evaluation, Scored, ScoredSet
from gshard_moe.evaluation.gains import add_gains, resampled_bleu
from gshard_moe.evaluation.held_out import set_names
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import CHECKPOINTS, Record
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.storage.paths import PathName, as_path

log = logging.getLogger(__name__)


def compare(
    run_a: PathName,
    run_b: PathName,
    split: str = "test",
    step: str | int | Sequence[str | int] = "latest",
    *,
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
    spbleu_model: PathName | None = None,
) -> Any:
    """Scores two runs on the same text, and returns what `compare --json` prints.

    Each is a run folder, or one checkpoint's folder in it. `step` is `latest`, `best` or a number,
    or a pair of them. The result has the `gain` of B over A in BLEU, its 95% `interval`, and both
    `runs` as `evaluate` scores them. With several test sets, it is a list.
    """
    steps = [step, step] if isinstance(step, str | int) else list(step)
    if len(steps) != 2 or "all" in steps:
        raise UserError("--step is latest, best or a number, or one for each run, as in 200,best.")
    model_a, checkpoint_a = _open(run_a, steps[0], mesh, overrides)
    model_b, checkpoint_b = _open(run_b, steps[1], mesh, overrides)
    if checkpoint_a.digest == checkpoint_b.digest:
        log.warning("A and B have the same weights. --step=A,B names a step for each.")
    names = _common_sets(model_a.config, model_b.config, split)
    a = b = Evaluation(model_a, names, spbleu_model)
    if model_a.record.path != model_b.record.path:
        b = Evaluation(model_b, names, spbleu_model)
    for set_a, set_b in zip(a.sets, b.sets, strict=True):
        _require_same_text(set_a, set_b)
    _warn_of_other_decoding(model_a.config, model_b.config)

    scored_a = a.score(checkpoint_a, reuse=True)
    if b is not a:
        model_a.weights = None  # two models may not fit in memory
    scored_b = b.score(checkpoint_b, reuse=True)
    results = list(map(_compared, a.sets, scored_a, scored_b))
    return results if len(results) > 1 else results[0]


def _open(
    name: PathName, step: str | int, mesh: MeshSizes, overrides: Sequence[str]
) -> tuple[TrainedModel, Checkpoint]:
    path = as_path(name)
    if path.name.isdecimal() and path.parent.name == CHECKPOINTS:
        path, step = path.parent.parent, path.name
    if not (record := Record.find(path)):
        raise UserError(f"{path} holds no run. Give a run's folder, or RUN/checkpoints/STEP.")
    if not record.config.translates:
        raise UserError(f"{path} holds a language model, and `compare` compares BLEU. Use `eval`.")
    [checkpoint] = Checkpoint.select(record, step)
    return TrainedModel.of(record, record.config_with(overrides), mesh), checkpoint


def _common_sets(a: Config, b: Config, split: str) -> list[str]:
    names_a, names_b = set_names(a, split), set_names(b, split)
    if set(names_a) != set(names_b):
        raise UserError(
            f"The runs have different test sets: {first_few(names_a)} in A, and "
            f"{first_few(names_b)} in B. Name one that both have with --split, or give one with "
            "--set data.test='PATH.{lang}'."
        )
    return names_a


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


def _warn_of_other_decoding(a: Config, b: Config) -> None:
    for key, values in changed_keys(a, b).items():
        if key.startswith("decode.") and key != "decode.batch_size":
            log.warning("%s is %s in A and %s in B. --set gives both the same.", key, *values)


def _compared(own: ScoredSet, a: Scored, b: Scored) -> dict[str, Any]:
    samples_a, samples_b = (resampled_bleu(own.held_out, x.translations) for x in (a, b))
    add_gains(b.summary, samples_b, a.summary, samples_a)
    overall = {key: b.summary[key] for key in ("split", "name", "gain", "interval")}
    return overall | {"runs": [a.summary, b.summary]}
