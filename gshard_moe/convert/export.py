"""A run's weights without its optimizer, from one checkpoint or as the mean of several."""

from collections.abc import Sequence

import jax

from gshard_moe.cluster.processes import on_leader
from gshard_moe.config.paths import PathName
from gshard_moe.errors import UserError
from gshard_moe.runs.checkpoints import Checkpoints
from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.trained import TrainedModel
from gshard_moe.sharding.mesh import MeshSizes


def export(
    workdir: PathName,
    output: PathName,
    *,
    step: str | int = "latest",
    average_last: int = 1,
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
) -> list[int]:
    """Writes the mean weights of the `average_last` checkpoints that end with `step`.

    `output` is a new folder, without the optimizer's state. Returns the checkpoints' steps.
    """
    if average_last < 1:
        raise UserError(f"average_last is 1 or more; got {average_last}.")
    source, target = RunFolder(workdir), RunFolder(output)
    on_leader(target.check_new)
    model = TrainedModel.load(source, step, mesh, source.config(overrides))
    steps = [s for s in on_leader(Checkpoints(source.checkpoints).steps) if s <= model.step]
    steps = [s for s in steps if s] or steps  # checkpoint 0 comes before all training here
    if len(steps) < average_last:
        raise UserError(
            f"Cannot average {average_last} checkpoints: up to step {model.step}, {source.path} "
            f"has {len(steps)}. Lower --average_last, or train with more train.keep_checkpoints."
        )
    steps, total = steps[-average_last:], model.weights
    for other in steps[:-1]:
        model.restore(source, other)
        total = jax.tree.map(jax.numpy.add, total, model.weights)
    model.weights = jax.tree.map(lambda w: w / len(steps), total)
    model.save_as(target, command="export", workdir=str(source.path), steps=steps)
    return steps
