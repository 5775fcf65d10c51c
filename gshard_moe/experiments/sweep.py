"""Training one config in several forms, and comparing each with the first."""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from etils import epath

from gshard_moe.cluster.processes import leader_first, on_leader
from gshard_moe.config import Config
from gshard_moe.config.run import require_config
from gshard_moe.data.prepared.folder import with_prepared
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import UserError
from gshard_moe.evaluation.evaluate import Checkpoint, Evaluation
from gshard_moe.evaluation.gains import resampled
from gshard_moe.evaluation.held_out import set_names
from gshard_moe.experiments.arms import (
    Arm,
    by_count,
    by_value,
    each_warning_once,
    require_comparable,
    share_vocabulary,
    train_arm,
    with_text,
)
from gshard_moe.experiments.equal_time import at_equal_time
from gshard_moe.experiments.results import Result, arm_entry, gain_plot, run_entry
from gshard_moe.models import VocabSizes, abstract_model
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import Record
from gshard_moe.sharding.mesh import MeshSizes, mesh_sizes
from gshard_moe.storage.paths import PathName, as_path
from gshard_moe.storage.writes import write_file, write_json
from gshard_moe.training.callbacks import Callback
from gshard_moe.training.opening import open_run

log = logging.getLogger(__name__)

_TIME_TOLERANCE = 0.1
# A run chooses these, or keeps them from the release that began it.
_AS_THE_FIRST = "model.dtype", "model.fused_attention", "data.normalize", "data.join_files"


def run_sweep(
    config: Config,
    workdir: PathName,
    num_experts: Collection[int] | int = (8, 32),
    callbacks: Sequence[Callback] = (),
    *,
    split: str = "test",
    mesh: MeshSizes = None,
    equal: str = "flops",
    seeds: int = 1,
    vary: str | None = None,
    before_run: Callable[[Config], object] | None = None,
) -> dict[str, Any]:
    """Trains and scores a dense model and each expert count. Returns what `sweep --json` prints.

    Each run has a folder of its own in `workdir`. It is announced to `before_run`, and calls the
    `callbacks`. With `train.patience`, each is scored at its best step.

    `equal`, `seeds` and `vary` are as the flags. `vary` takes the place of `num_experts`.
    """
    require_config(config)
    if equal not in ("flops", "time"):
        raise UserError(f"--equal is flops or time; got '{equal}'.")
    if not isinstance(seeds, int) or seeds < 1:
        raise UserError(f"--seeds counts from 1; got {seeds!r}.")
    if equal == "time" and config.train.epochs:
        raise UserError("--equal=time needs a budget of train.steps or train.time, not of epochs.")
    equal = "time" if config.train.time else equal
    if not config.translates:
        raise UserError("A sweep compares BLEU. Train language models with `train --num_experts`.")
    config = with_prepared(config, has_vocabulary=False)
    name, *others = set_names(config, split)
    if others:
        log.info("The sweep is scored on the test set '%s'. --split names another.", name)
    folder = as_path(workdir)
    if Record.find(folder, shared=True):
        raise UserError(f"{folder} holds one run, not a sweep. Choose another --workdir.")
    arms = _arms(config, folder, num_experts, vary)
    for arm in arms:
        mesh_sizes(mesh, jax.device_count(), arm.config.model.num_experts)
        abstract_model(arm.config.model, VocabSizes(1))  # a router may refuse its settings
    arms = leader_first(lambda: with_text(arms, name))
    with each_warning_once():
        if equal == "time" and not config.train.time:
            require_comparable(arms[0], folder)
            arms = at_equal_time(arms, folder, mesh)
        runs = [arm.seeded(number) for number in range(seeds) for arm in arms]
        for run in runs:
            require_comparable(run, folder)

        results = []
        for run in runs:
            log.info("Sweep: %s", folder / run.name)
            if before_run:
                before_run(run.config)
            step = train_arm(run, folder, mesh, _vocabulary(run, runs, folder), callbacks)
            require_comparable(run, folder)  # as the text may have been replaced meanwhile
            results.append(_score(run, folder, mesh, step, name))
    by_arm = [results[i :: len(arms)] for i in range(len(arms))]
    entries = [
        {"label": arm.label, **arm_entry(own, None if own is by_arm[0] else by_arm[0])}
        for arm, own in zip(arms, by_arm, strict=True)
    ]
    if equal == "time" and not config.train.patience:
        _warn_of_unequal_times(entries)

    plot = folder / f"gains.{split}.svg"
    first = arms[0].config.train
    steps = first.steps if first.budget == "steps" else entries[0]["step"]
    settings = {"steps": steps, "equal": equal, "seeds": seeds, "vary": vary}
    result = {"split": name, **settings, "runs": entries, "plot": str(plot)}
    on_leader(lambda: write_file(plot, gain_plot(entries)))
    on_leader(lambda: write_json(folder / f"sweep.{split}.json", result))
    return result


def _arms(
    config: Config, folder: epath.Path, num_experts: Collection[int] | int, vary: str | None
) -> list[Arm]:
    """All compute as the first does, also if that began on another machine."""

    def of(config: Config) -> list[Arm]:
        return by_count(config, num_experts) if vary is None else by_value(config, vary)

    first = of(config)[0]
    chosen = open_run(first.config, folder / first.name).config
    return of(config.with_values({key: chosen[key] for key in _AS_THE_FIRST}))


def _vocabulary(own: Arm, runs: Sequence[Arm], folder: epath.Path) -> Vocabulary | None:
    """An earlier run's vocabulary, as another machine might not train quite the same one."""
    for arm in runs:
        is_alike = share_vocabulary(own.config, arm.config)
        if record := is_alike and Record.find(folder / arm.name, shared=True):
            return record.vocabulary
    return None


def _score(arm: Arm, folder: epath.Path, mesh: MeshSizes, step: int, name: str) -> Result:
    config, record, _, _ = open_run(arm.config, folder / arm.name)
    assert record
    model = TrainedModel.of(record, config, mesh)
    evaluation = Evaluation(model, [name])
    # With patience, the last steps made it no better.
    [checkpoint] = Checkpoint.select(record, "best" if config.train.patience else step)
    [(summary, _, measurements)] = evaluation.score(checkpoint, reuse=True)
    model.weights = None  # the next run trains in their memory
    samples = resampled(evaluation.sets[0].held_out, measurements)
    return Result(run_entry(model, summary), samples)


def _warn_of_unequal_times(entries: Sequence[dict[str, Any]]) -> None:
    baseline, *others = entries
    for entry in others:
        ratio = entry["train_seconds"] / baseline["train_seconds"]
        if abs(ratio - 1) > _TIME_TOLERANCE:
            log.warning(
                "%s trained for %.2f times as long as %s, so their times are not equal. The "
                "machine's speed changed, or the trial was too short to show that of a step.",
                *(entry["label"], ratio, baseline["label"]),
            )
