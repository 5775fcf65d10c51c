"""Slots travel to their experts' devices, are served there, and come back.

Where the split moves between G and E, the compiler adds an all-to-all. For dropless routing, E
counts shards of experts.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from gshard_moe.kernels import choice
from gshard_moe.sharding import constrain, local_slots
from gshard_moe.sharding.layout import shard_count

# From any part of the slots, split by expert, to the experts' outputs for them.
Serve = Callable[[jax.Array], jax.Array]

# Each chunk reads the weights again. For an expert with fewer slots, that costs more than waiting.
FEWEST_SLOTS = 1024


def chunk_count(x_EGCM: jax.Array, num_experts: int) -> int:
    """The number of parts in which these slots had best travel."""
    E, G, C, _ = x_EGCM.shape
    slots = E * G * C // shard_count("expert_group") // num_experts
    if slots < FEWEST_SLOTS or not local_slots.are_separable(E):
        return 1
    return min(choice.exchange_chunks(), C)


def exchange(serve: Serve, x_EGCM: jax.Array, chunks: int) -> jax.Array:
    """`serve(x)`, split by group as `x` is."""

    def on_arrival(x_EGCM: jax.Array) -> jax.Array:
        return serve(checkpoint_name(x_EGCM, "exchange"))

    if chunks > 1:
        y_EGCM = _overlapped(on_arrival, _by_group(x_EGCM), chunks)
    else:
        y_EGCM = _to_groups(on_arrival(_to_experts(x_EGCM)))
    return checkpoint_name(y_EGCM, "exchange")


def _overlapped(serve: Serve, x_EGCM: jax.Array, chunks: int) -> jax.Array:
    """A pipeline, in which one chunk of the slots travels while another is served.

    While the first arrives and the last returns, a device serves its local slots.
    """
    stages = _to_experts, functools.partial(_serve_remote, serve), _to_groups
    parts = jnp.array_split(x_EGCM, chunks, axis=2)
    first, last = jnp.array_split(_by_expert(local_slots.take(x_EGCM)), 2, axis=2)

    ticks = range(chunks + len(stages) - 1)
    for tick in ticks:
        for i in range(chunks):
            if 0 <= tick - i < len(stages):
                parts[i] = stages[tick - i](parts[i])
        if tick == ticks[0]:
            first = serve(first)
        if tick == ticks[-1]:
            last = serve(last)
        # Or the compiler would fuse the chunks again, and leave some all-to-alls without a product.
        parts, first, last = jax.lax.optimization_barrier((parts, first, last))

    local_EGCM = jnp.concatenate([first, last], axis=2)
    return _by_group(local_slots.put(jnp.concatenate(parts, axis=2), local_EGCM))


def _serve_remote(serve: Serve, x_EGCM: jax.Array) -> jax.Array:
    remote_EGCM = _by_expert(local_slots.remove(x_EGCM))
    return local_slots.make_room(serve(remote_EGCM))


# An exchange names the split on both of its sides, so that its gradient travels at the same place.


def _to_experts(x_EGCM: jax.Array) -> jax.Array:
    return _by_expert(_by_group(x_EGCM))


def _to_groups(y_EGCM: jax.Array) -> jax.Array:
    return _by_group(_by_expert(y_EGCM))


def _by_group(x_EGCM: jax.Array) -> jax.Array:
    return constrain(x_EGCM, None, "group", None, "embed")


def _by_expert(x_EGCM: jax.Array) -> jax.Array:
    return constrain(x_EGCM, "expert", "expert_group", None, "embed")
