"""Which experts the tokens of each direction choose."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from gshard_moe.config import Direction
from gshard_moe.data.batches import in_batches
from gshard_moe.data.packing import pack
from gshard_moe.decoding.trained import TrainedModel
from gshard_moe.sharding.layout import put_rows, shard_count

_ROWS = 16  # a device; few, as a batch holds one direction


def expert_load(
    model: TrainedModel, lines: Mapping[Direction, Sequence[Sequence[str]]]
) -> dict[str, np.ndarray]:
    """For each side with experts, their choices by [direction, MoE layer, expert].

    The decoder reads the references. Pairs are cut at the length of a row.
    """
    vocabulary, length = model.vocabulary, model.config.data.row_length
    rows = _ROWS * shard_count("batch", model.mesh)

    def load(weights: Any, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        _, routers = nnx.merge(model.graph, weights)(batch)
        return {side: stats.load for side, stats in routers.items()}

    def cut(sentences: list[list[int]]) -> list[list[int]]:
        return [[*ids[:-1][: length - 1], ids[-1]] for ids in sentences]

    count = jax.jit(load, out_shardings=NamedSharding(model.mesh, PartitionSpec()))
    totals = []
    for direction, own in lines.items():
        sources = vocabulary.encode_source([line[0] for line in own], direction.target)
        targets = vocabulary.encode_target([line[1] for line in own])
        packed = vocabulary.start(direction.target), pack(cut(sources), cut(targets), length)
        found = []
        for batch in in_batches([packed], rows, vocabulary.ends):
            placed = put_rows(batch, model.mesh)
            with jax.set_mesh(model.mesh):
                found.append(jax.device_get(count(model.weights, placed)))
        totals.append(jax.tree.map(lambda *parts: np.sum(parts, axis=0), *found))
    return jax.tree.map(lambda *parts: np.stack(parts), *totals)
