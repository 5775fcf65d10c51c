"""Pipelining as sharding, after GSPMD: a buffer with one entry for each stage shifts along them.

Letters in names: P stages, D layers a stage, U microbatches.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.errors import UserError
from gshard_moe.sharding import constrain
from gshard_moe.sharding.layout import current_layout, mesh_axes, shard_count

# (x, what else is known of its rows, a layer's weights, its number) -> x, sums over its tokens
Layer = Callable[[jax.Array, Any, Any, jax.Array], tuple[jax.Array, Any]]


def pipeline(
    layer: Layer, x_BLM: jax.Array, rows: Any, weights: Any, group_rows: int
) -> tuple[jax.Array, Any]:
    """What a scan of `layer` over stacked `weights` gives. Groups of rows stay together."""
    P, count = shard_count("layer"), len(jax.tree.leaves(weights)[0])
    U, D = current_layout().pipeline_microbatches or P, -(-count // P)
    if len(x_BLM) % (U * group_rows):
        raise UserError(f"{len(x_BLM)} rows do not make {U} microbatches of whole routing groups.")

    def by_stage(w: jax.Array) -> jax.Array:
        w = jnp.pad(w, [(0, P * D - count)] + [(0, 0)] * (w.ndim - 1))
        return w.reshape(P, D, *w.shape[1:])

    def by_microbatch(a: jax.Array) -> jax.Array:  # in turns, so that each spans all devices
        a = a.reshape(-1, U, group_rows, *a.shape[1:]).swapaxes(0, 1)
        return _stacked(a.reshape(U, -1, *a.shape[3:]), None)

    def stage(x: jax.Array, rows: Any, layers: Any) -> tuple[jax.Array, Any]:
        def run(x: jax.Array, own: Any) -> tuple[jax.Array, Any]:
            weights, number, is_real = own
            y, sums = layer(x, rows, weights, number)
            return jnp.where(is_real, y, x) if count % P else y, sums

        return jax.lax.scan(run, x, layers)

    stages = jax.vmap(stage, spmd_axis_name=mesh_axes("layer"))
    layers = jax.tree.map(by_stage, (weights, jnp.arange(count), jnp.ones(count, bool)))
    inputs = jax.tree.map(by_microbatch, (x_BLM, rows))

    def tick(buffer: Any, t: jax.Array) -> tuple[Any, Any]:
        x, rows = jax.tree.map(lambda held, a: _shift(held, a[t % U]), buffer, inputs)
        x, sums = stages(x, rows, layers)
        busy_P = (t >= jnp.arange(P)) & (t < jnp.arange(P) + U)
        return (x, rows), (
            constrain(x[-1], "batch", "length", "embed"),
            jax.tree.map(lambda s: jnp.where(busy_P, s.T, 0).T, sums),
        )

    empty = jax.tree.map(lambda a: jnp.zeros((P, *a.shape[1:]), a.dtype), inputs)
    _, (y, sums) = jax.lax.scan(tick, empty, jnp.arange(U + P - 1))
    y = _stacked(y, None)[P - 1 :].reshape(U, -1, group_rows, *x_BLM.shape[1:]).swapaxes(0, 1)
    sums = jax.tree.map(lambda s: s.sum(0).reshape(P * D, *s.shape[3:])[:count], sums)
    return constrain(y.reshape(x_BLM.shape), "batch", "length", "embed"), sums


def _shift(held: jax.Array, new: jax.Array) -> jax.Array:
    """Each stage takes what the one before it held: a collective permute. The first takes `new`."""
    first = jnp.arange(len(held)).reshape(-1, *[1] * new.ndim) == 0
    return _stacked(jnp.where(first, new, jnp.roll(held, 1, 0)), "layer")


def _stacked(a: jax.Array, axis: str | None) -> jax.Array:
    """Names the axes of a stack of activations, or of segments or keys."""
    return constrain(a, axis, "batch", *(("length", "embed") if a.ndim == 4 else (None,)))
