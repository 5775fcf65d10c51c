"""Summing a function of each token's logits, without holding all the logits at once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gshard_moe.kernels import choice
from gshard_moe.sharding import constrain
from gshard_moe.sharding.layout import shard_count
from gshard_moe.sharding.mesh import target_platform


class Logits(NamedTuple):
    """Stands for `x @ table.T`."""

    x_BLM: jax.Array
    table_VM: jax.Array


# From the logits of N tokens to their values [N,1], and to the values' gradients as a quotient of
# [N,V] and [N,1]. The division is cheaper on the narrow side of each product.
PerToken = Callable[..., tuple[jax.Array, jax.Array, jax.Array]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def sum_over_tokens(
    per_token: PerToken, vocab_size: int, real_BL: jax.Array, logits: Logits, *fixed: Logits
) -> jax.Array:
    """Sums over the real tokens. `per_token` also gets the `fixed` logits, without gradients.

    Logits past `vocab_size` are minus infinity.
    """
    return _forward(per_token, vocab_size, real_BL, logits, *fixed)[0]


def _forward(
    per_token: PerToken, vocab_size: int, real_BL: jax.Array, logits: Logits, *fixed: Logits
) -> tuple[jax.Array, tuple[Logits | None, ...]]:
    """The result is one number, so its gradients can be had while each chunk is at hand."""
    x_BLM, table_VM = logits
    (B, L, M), V, dtype = x_BLM.shape, len(table_VM), x_BLM.dtype
    count = _chunk_count(B, L, M, V)
    dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
    all_x, tables = zip(logits, *fixed, strict=True)

    def product(x_NM: jax.Array, table_VM: jax.Array) -> jax.Array:
        logits_NV = jnp.einsum("NM,VM->NV", x_NM, table_VM, preferred_element_type=jnp.float32)
        logits_NV = constrain(logits_NV, "group", "vocab")
        if vocab_size < V:
            logits_NV = jnp.where(jnp.arange(V) < vocab_size, logits_NV, -jnp.inf)
        return logits_NV

    def chunk(dtable_VM: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        own_x, real_N1 = inputs
        value_N1, slope_NV, divisor_N1 = per_token(*map(product, own_x, tables))
        scale_N1, slope_NV = real_N1 / divisor_N1, slope_NV.astype(dtype)
        dtable_VM += dot(slope_NV.T, (own_x[0] * scale_N1).astype(dtype))
        dx_NM = (dot(slope_NV, table_VM) * scale_N1).astype(dtype)
        return dtable_VM, (jnp.where(real_N1, value_N1, 0), dx_NM)

    def chunks(a: jax.Array) -> jax.Array:  # cut along L, so that each spans all devices
        a = a.reshape(B, count, L // count, -1).swapaxes(0, 1).reshape(count, B * L // count, -1)
        return constrain(a, None, "group", None)

    inputs = jax.tree.map(chunks, (all_x, real_BL))
    dtable_VM, (values, dx) = jax.lax.scan(chunk, jnp.zeros((V, M), jnp.float32), inputs)
    dx_BLM = dx.reshape(count, B, L // count, M).swapaxes(0, 1).reshape(B, L, M)
    return values.sum(), (None, Logits(dx_BLM, dtable_VM.astype(dtype)), *(None for _ in fixed))


def _backward(per_token: PerToken, vocab_size: int, grads: Any, scale: jax.Array) -> Any:
    return jax.tree.map(lambda grad: (grad * scale).astype(grad.dtype), grads)


sum_over_tokens.defvjp(_forward, _backward)


def _chunk_count(rows: int, length: int, width: int, vocab_size: int) -> int:
    """The number of parts into which the rows are cut, so that one part's logits fit in memory."""
    most = choice.loss_chunk(target_platform())
    tokens = rows * length / shard_count("group")
    # A chunk of few tokens would spend its time on reading and writing the table.
    wanted = min(tokens * vocab_size / shard_count("vocab") / most, tokens / max(width, 256))
    return next((n for n in range(1, length) if length % n == 0 and n >= wanted), length)
