"""The paper's layer: tokens travel to their experts' slots, and back."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from gshard_moe.kernels import choice
from gshard_moe.kernels.feed_forward import slotted_experts
from gshard_moe.kernels.formula import Weights
from gshard_moe.routing import Routing
from gshard_moe.routing.dispatch import by_einsum, by_index
from gshard_moe.sharding import constrain, local_slots
from gshard_moe.sharding.layout import shard_count

# Each chunk reads the weights again. For an expert with fewer slots, that costs more than waiting.
_FEWEST_SLOTS = 1024


def serve_slots(
    method: str, capacity: int, weights: Weights, x_GSM: jax.Array, routing: Routing
) -> jax.Array:
    """Where the split moves between G and E, the compiler adds an all-to-all."""
    mover = by_einsum if method == "einsum" else by_index

    x_EGCM = mover.dispatch(x_GSM, routing, len(weights.wi), capacity)
    if (chunks := _chunks(x_EGCM)) > 1:
        y_EGCM = _overlapped(weights, _by_group(x_EGCM), chunks)
    else:
        y_EGCM = _to_groups(_serve(weights, _to_experts(x_EGCM)))
    y_EGCM = checkpoint_name(y_EGCM, "exchange")
    return constrain(mover.combine(y_EGCM, routing), "group", None, "embed")


def _chunks(x_EGCM: jax.Array) -> int:
    E, G, C, _ = x_EGCM.shape
    slots = G * C // shard_count("expert_group")
    if slots < _FEWEST_SLOTS or not local_slots.are_separable(E):
        return 1
    return min(choice.exchange_chunks(), C)


def _overlapped(weights: Weights, x_EGCM: jax.Array, chunks: int) -> jax.Array:
    """A pipeline, in which one chunk of the slots travels while another is served.

    While the first arrives and the last returns, a device serves its local slots.
    """
    stages = _to_experts, functools.partial(_serve_remote, weights), _to_groups
    parts = jnp.array_split(x_EGCM, chunks, axis=2)
    first, last = jnp.array_split(_by_expert(local_slots.take(x_EGCM)), 2, axis=2)

    ticks = range(chunks + len(stages) - 1)
    for tick in ticks:
        for i in range(chunks):
            if 0 <= tick - i < len(stages):
                parts[i] = stages[tick - i](parts[i])
        if tick == ticks[0]:
            first = _serve(weights, first)
        if tick == ticks[-1]:
            last = _serve(weights, last)
        # Or the compiler would fuse the chunks again, and leave some all-to-alls without a product.
        parts, first, last = jax.lax.optimization_barrier((parts, first, last))

    local_EGCM = jnp.concatenate([first, last], axis=2)
    return _by_group(local_slots.put(jnp.concatenate(parts, axis=2), local_EGCM))


def _serve_remote(weights: Weights, x_EGCM: jax.Array) -> jax.Array:
    remote_EGCM = _by_expert(local_slots.remove(x_EGCM))
    return local_slots.make_room(_serve(weights, remote_EGCM))


def _serve(weights: Weights, x_EGCM: jax.Array) -> jax.Array:
    return slotted_experts(weights, checkpoint_name(x_EGCM, "exchange"))


# An exchange names the split on both of its sides, so that its gradient travels at the same place.


def _to_experts(x_EGCM: jax.Array) -> jax.Array:
    return _by_expert(_by_group(x_EGCM))


def _to_groups(y_EGCM: jax.Array) -> jax.Array:
    return _by_group(_by_expert(y_EGCM))


def _by_group(x_EGCM: jax.Array) -> jax.Array:
    return constrain(x_EGCM, None, "group", None, "embed")


def _by_expert(x_EGCM: jax.Array) -> jax.Array:
    return constrain(x_EGCM, "expert", "expert_group", None, "embed")
