"""Which experts the tokens of each direction choose."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from gshard_moe.evaluation.likelihood import Lines, held_out_batches
from gshard_moe.runs.model import TrainedModel


def expert_load(model: TrainedModel, lines: Lines) -> dict[str, np.ndarray]:
    """For each side with experts, the counts of choices by [direction, MoE layer, expert].

    The decoder reads the references. Pairs are cut at the length of a row.
    """

    @model.placement.jit
    def load(weights: Any, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        _, routers = nnx.merge(model.graph, weights)(batch)
        return {side: stats.load for side, stats in routers.items()}

    totals = []
    for direction, own in lines.items():
        batches = held_out_batches(model, {direction: own}, cut=True)
        found = [load(model.weights, batch) for batch in batches]
        totals.append(jax.tree.map(lambda *parts: np.sum(parts, axis=0), *found))
    return jax.tree.map(lambda *parts: np.stack(parts), *totals)
