"""A run's weights without its optimizer, from one checkpoint or as the mean of several."""

from collections.abc import Sequence

import jax

from gshard_moe.cluster.processes import on_leader
from gshard_moe.errors import UserError
from gshard_moe.runs.checkpoints import Checkpoints
from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.trained import TrainedModel


def export(
    source: RunFolder,
    output: RunFolder,
    step: str,
    average_last: int,
    mesh: str | None,
    overrides: Sequence[str],
) -> list[int]:
    """Averages the checkpoints that end with `step`, and returns their steps."""
    on_leader(output.check_new)
    model = TrainedModel.load(source, step, mesh, source.config(overrides))
    assert model.step is not None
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
    model.save_as(output, command="export", workdir=str(source.path), steps=steps)
    return steps
