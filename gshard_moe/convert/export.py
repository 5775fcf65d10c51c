"""A run's weights without its optimizer, from one checkpoint or as the mean of several."""

from collections.abc import Sequence
from typing import get_args

from gshard_moe import migration
from gshard_moe.cluster.processes import on_leader
from gshard_moe.config import Config, changed_keys
from gshard_moe.config.run import Precision
from gshard_moe.config.section import as_list
from gshard_moe.convert import search, to_ctranslate2, to_transformers
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import UserError, suggest
from gshard_moe.runs.claiming import claiming, require_outside_runs
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import Record
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.storage.paths import PathName, as_path
from gshard_moe.storage.writes import new_folder, reporting_write_errors

_OURS = "gshard"

FORMATS = {"transformers": to_transformers, "ctranslate2": to_ctranslate2}


def export(
    workdir: PathName,
    output: PathName,
    *,
    step: str | int = "latest",
    average_last: int = 1,
    format: str = _OURS,
    precision: str = "float32",
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
) -> list[int]:
    """Writes the mean weights of the `average_last` checkpoints that end with `step`.

    `output` is a new folder, without the optimizer's state: a run folder, or one in the `format`
    `transformers` or `ctranslate2`. It holds the weights at `precision`, which is `float32`,
    `bfloat16` or `int8`, and translates so by default. Returns the checkpoints' steps.
    """
    if format not in (known := [_OURS, *FORMATS]):
        raise UserError(f"Unknown format '{format}'. {suggest(format, known)}")
    if precision not in get_args(Precision):
        raise UserError(
            f"Unknown precision '{precision}'. {suggest(precision, get_args(Precision))}"
        )
    source = Record.open(workdir)
    steps = on_leader(lambda: _steps(source, step, average_last))
    if format != _OURS:
        config = source.config_with(overrides)
        on_leader(lambda: _to_library(format, precision, source, config, steps, output))
        return steps
    config = source.derived_config([f"decode.precision={precision}", *as_list(overrides)])
    with claiming(output) as target:
        model = TrainedModel.of(source, config, mesh)
        model.restore(*steps)
        model.write_run(target, "export", model, precision)
    return steps


def _steps(source: Record, step: str | int, count: int) -> list[int]:
    """The steps to average. An old checkpoint that was kept as the best would spoil the mean."""
    if count < 1:
        raise UserError(f"average_last is 1 or more; got {count}.")
    last, stored = source.checkpoints.select_one(step), source.checkpoints.steps()
    steps = [last]
    for earlier in reversed([s for s in stored if 0 < s < last]):  # 0 precedes all training here
        if len(steps) == count or _previous_save(source, steps[0]) > earlier:
            break
        steps.insert(0, earlier)
    if len(steps) < count:
        raise UserError(
            f"Cannot average {count} checkpoints: up to step {last}, {source.path} has "
            f"{len(steps)} in a row. Lower --average_last, or train with more "
            "train.keep_checkpoints."
        )
    return steps


def _previous_save(source: Record, step: int) -> int:
    configs = [start.config for start in source.starts if start.from_step < step]
    config = configs[-1] if configs else source.config
    intervals = config.train.checkpoint_every, config.train.eval_every if config.data.dev else 0
    return migration.previous_checkpoint(source.checkpoints.progress(step), step, intervals)


def _to_library(
    format: str,
    precision: str,
    source: Record,
    config: Config,
    steps: Sequence[int],
    output: PathName,
) -> None:
    stored, vocabulary = source.config, source.vocabulary.sealed()
    model = TrainedModel(config, vocabulary, source.directions, None, record=source)
    model.steps = steps
    reasons = misfits(stored, model.vocabulary)
    if format in reasons:
        others = [name for name in (*FORMATS, _OURS) if name not in reasons]
        raise UserError(
            f"This model cannot be exported to {format}: {reasons[format]}. As it is, "
            f"--format={' or '.join(others)} can hold it."
        )
    if idle := [key for key in changed_keys(stored, config) if key not in search.KEYS]:
        raise UserError(f"This export cannot change {idle[0]}; only {', '.join(search.KEYS)}.")
    require_outside_runs(output)
    with new_folder(output) as folder, reporting_write_errors(as_path(output)):
        FORMATS[format].write(model, folder, precision)


def misfits(config: Config, vocabulary: Vocabulary) -> dict[str, str]:
    """For each format that cannot hold this model, the reason."""
    reasons = {name: list(module.misfits(config, vocabulary)) for name, module in FORMATS.items()}
    return {name: "; ".join(own) for name, own in reasons.items() if own}
