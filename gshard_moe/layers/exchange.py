"""The paper's layer: tokens travel to their experts' slots, and back."""

import functools

import jax

from gshard_moe.kernels.feed_forward import slotted_experts
from gshard_moe.kernels.formula import Weights
from gshard_moe.routing import Routing
from gshard_moe.routing.dispatch import by_einsum, by_index
from gshard_moe.routing.dispatch.exchange import chunk_count, exchange
from gshard_moe.sharding import constrain


def serve_slots(
    method: str, capacity: int, weights: Weights, x_GSM: jax.Array, routing: Routing
) -> jax.Array:
    mover, E = by_einsum if method == "einsum" else by_index, len(weights.wi)
    x_EGCM = mover.dispatch(x_GSM, routing, E, capacity)
    serve = functools.partial(slotted_experts, weights)
    y_EGCM = exchange(serve, x_EGCM, chunk_count(x_EGCM, E))
    return constrain(mover.combine(y_EGCM, routing), "group", None, "embed")
