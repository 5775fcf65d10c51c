"""The experts' products over rows that are sorted by expert, however many each has."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.kernels import choice, fused
from gshard_moe.kernels.formula import Weights, by_row, feed_forward
from gshard_moe.kernels.native import products as native


def grouped_experts(weights: Weights, x_RM: jax.Array, count_E: jax.Array) -> jax.Array:
    """Rows after the last expert's give zeros. Counts are multiples of `choice.alignment`."""
    with choice.own_precision(x_RM.dtype):
        return FORMS[choice.grouped(x_RM.dtype)](weights, x_RM, count_E)


def reference(weights: Weights, x_RM: jax.Array, count_E: jax.Array) -> jax.Array:
    used_R1 = jnp.arange(len(x_RM))[:, None] < count_E.sum()
    product = functools.partial(jax.lax.ragged_dot, group_sizes=count_E)
    spread = by_row(count_E, len(x_RM))
    y_RM = feed_forward(product, weights, jnp.where(used_R1, x_RM, 0), spread=spread)
    return jnp.where(used_R1, y_RM, 0)


def _on_hopper(weights: Weights, x_RM: jax.Array, count_E: jax.Array) -> jax.Array:
    from gshard_moe.kernels import hopper  # Mosaic takes long to import

    return hopper.experts(weights, x_RM, count_E)


def _in_triton(weights: Weights, x_RM: jax.Array, count_E: jax.Array) -> jax.Array:
    from gshard_moe.kernels import triton  # Pallas takes long to import

    return fused.experts(triton.PRODUCTS, weights, x_RM, count_E)


_expert = functools.partial(feed_forward, jnp.matmul)


def _of_expert(weights: Weights, e: jax.Array) -> Weights:
    return jax.tree.map(lambda w: w[e], weights)


@jax.custom_vjp
def _in_blocks(weights: Weights, x_RM: jax.Array, count_E: jax.Array) -> jax.Array:
    def block(e: jax.Array, total: None, x_BM: jax.Array) -> tuple[jax.Array, None]:
        return _expert(_of_expert(weights, e), x_BM), None

    return _each_block(block, None, count_E, x_RM)[0]


def _backward(saved: Any, dy_RM: jax.Array) -> tuple[Weights, jax.Array, None]:
    weights, x_RM, count_E = saved

    def block(e: jax.Array, total: Weights, x_BM: jax.Array, dy_BM: jax.Array) -> Any:
        own, dx_BM = jax.vjp(_expert, _of_expert(weights, e), x_BM)[1](dy_BM)
        return dx_BM, jax.tree.map(lambda all, part: all.at[e].set(all[e] + part), total, own)

    zeros = jax.tree.map(lambda w: jnp.zeros(w.shape, jnp.float32), weights)
    dx_RM, total = _each_block(block, zeros, count_E, x_RM, dy_RM)
    return jax.tree.map(lambda dw: dw.astype(x_RM.dtype), total), dx_RM, None


_in_blocks.defvjp(lambda *args: (_in_blocks(*args), args), _backward)


def _each_block(
    function: Callable[..., tuple[jax.Array, Any]], total: Any, count_E: jax.Array, *rows: jax.Array
) -> tuple[jax.Array, Any]:
    """Loops over as many blocks as there are. A block has one expert, and is padded with zeros."""
    R = len(rows[0])
    size = min(max(1 << (R // len(count_E) // 2).bit_length(), 16), 256)
    blocks_E = -(-count_E // size)
    end_E, last_block_E = count_E.cumsum(), blocks_E.cumsum()
    padded = [jnp.pad(a, [(0, size), (0, 0)]) for a in rows]

    def body(i: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        e = (last_block_E <= i).sum()
        start = end_E[e] - count_E[e] + (i - last_block_E[e] + blocks_E[e]) * size
        own_B1 = (start + jnp.arange(size) < end_E[e])[:, None]
        parts = (jnp.where(own_B1, jax.lax.dynamic_slice_in_dim(a, start, size), 0) for a in padded)
        y_BM, total = function(e, carry[1], *parts)
        y_BM = jnp.where(own_B1, y_BM, 0)  # a bias makes something of nothing
        # The zeros at a block's end lie on rows that a later block writes.
        return jax.lax.dynamic_update_slice_in_dim(carry[0], y_BM, start, 0), total

    y_RM, total = jax.lax.fori_loop(0, last_block_E[-1], body, (jnp.zeros_like(padded[0]), total))
    return y_RM[:R], total


FORMS: dict[str, Callable[..., jax.Array]] = {
    "reference": reference,
    "blocks": _in_blocks,
    "native": functools.partial(fused.experts, native.PRODUCTS),
    "hopper": _on_hopper,
    "triton": _in_triton,
}
