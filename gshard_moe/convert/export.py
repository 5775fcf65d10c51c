"""A run's weights without its optimizer, from one checkpoint or as the mean of several."""

from collections.abc import Sequence
from typing import get_args

import jax

from gshard_moe.cluster.processes import on_leader
from gshard_moe.config import Config, changed_keys
from gshard_moe.config.paths import PathName, as_path
from gshard_moe.config.run import Precision
from gshard_moe.convert import search
from gshard_moe.convert.formats import FORMATS, misfits
from gshard_moe.convert.stored_model import StoredModel
from gshard_moe.errors import UserError, suggest
from gshard_moe.outputs import new_folder
from gshard_moe.runs.checkpoints import Checkpoints
from gshard_moe.runs.files import reporting_write_errors
from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.trained import TrainedModel
from gshard_moe.sharding.mesh import MeshSizes

_OURS = "gshard"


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
    source = RunFolder(workdir)
    overrides = [overrides] if isinstance(overrides, str) else overrides
    if format == _OURS:
        overrides = [*source.fresh_overrides(), f"decode.precision={precision}", *overrides]
    config = source.config(overrides)
    steps = on_leader(lambda: _steps(source, step, average_last))
    if format != _OURS:
        on_leader(lambda: _to_library(format, precision, source, config, steps, output))
        return steps
    target = RunFolder(output)
    on_leader(target.check_new)
    model = TrainedModel.load(source, steps[-1], mesh, config)
    total = model.weights
    for other in steps[:-1]:
        model.restore(source, other)
        total = jax.tree.map(jax.numpy.add, total, model.weights)
    model.weights = jax.tree.map(lambda w: w / len(steps), total)
    origin = {"command": "export", "workdir": str(source.path), "steps": steps}
    model.save_as(target, precision=precision, **origin)
    return steps


def _steps(source: RunFolder, step: str | int, count: int) -> list[int]:
    if count < 1:
        raise UserError(f"average_last is 1 or more; got {count}.")
    checkpoints = Checkpoints(source.checkpoints)
    last = checkpoints.select_one(step)
    steps = [s for s in checkpoints.steps() if s <= last]
    steps = [s for s in steps if s] or steps  # checkpoint 0 comes before all training here
    if len(steps) < count:
        raise UserError(
            f"Cannot average {count} checkpoints: up to step {last}, {source.path} "
            f"has {len(steps)}. Lower --average_last, or train with more train.keep_checkpoints."
        )
    return steps[-count:]


def _to_library(
    format: str,
    precision: str,
    source: RunFolder,
    config: Config,
    steps: Sequence[int],
    output: PathName,
) -> None:
    model = StoredModel(source, config, steps)
    stored = source.config()
    reasons = misfits(stored, model.vocabulary)
    if format in reasons:
        others = [name for name in (*FORMATS, _OURS) if name not in reasons]
        raise UserError(
            f"This model cannot be exported to {format}: {reasons[format]}. As it is, "
            f"--format={' or '.join(others)} can hold it."
        )
    if idle := [key for key in changed_keys(stored, config) if key not in search.KEYS]:
        raise UserError(f"This export cannot change {idle[0]}; only {', '.join(search.KEYS)}.")
    with new_folder(output) as folder, reporting_write_errors(as_path(output)):
        FORMATS[format].write(model, folder, precision)
