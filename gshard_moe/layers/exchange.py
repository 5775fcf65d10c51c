"""The paper's layer: tokens travel to their experts' slots, and back."""

import jax

from gshard_moe.kernels.feed_forward import slotted_experts
from gshard_moe.kernels.fused import Weights
from gshard_moe.routing import Routing, einsum_dispatch, index_dispatch
from gshard_moe.sharding import constrain


def serve_slots(
    method: str, capacity: int, weights: Weights, x_GSM: jax.Array, routing: Routing
) -> jax.Array:
    """Where the split moves between G and E, the compiler adds an all-to-all."""
    mover = einsum_dispatch if method == "einsum" else index_dispatch

    x_EGCM = mover.dispatch(x_GSM, routing, len(weights[0]), capacity)
    x_EGCM = constrain(x_EGCM, None, "group", None, "embed")
    x_EGCM = constrain(x_EGCM, "expert", "expert_group", None, "embed")
    y_EGCM = slotted_experts(weights, x_EGCM)
    y_EGCM = constrain(y_EGCM, "expert", "expert_group", None, "embed")
    y_EGCM = constrain(y_EGCM, None, "group", None, "embed")
    return constrain(mover.combine(y_EGCM, routing), "group", None, "embed")
