"""Cross-entropy over a large vocabulary, without holding all the logits at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gshard_moe.kernels import choice
from gshard_moe.kernels.native import loss as native
from gshard_moe.sharding import constrain
from gshard_moe.sharding.layout import shard_count
from gshard_moe.sharding.mesh import target_platform


def cross_entropy_sum(
    x_BLM: jax.Array,
    table_VM: jax.Array,
    target_BL: jax.Array,
    real_BL: jax.Array,
    vocab_size: int,
    smoothing: float,
) -> jax.Array:
    """Of the logits `x @ table.T`, with `smoothing` spread over the first `vocab_size` rows."""
    form = FORMS[choice.loss(x_BLM.dtype)]
    return form(x_BLM, table_VM, target_BL, real_BL, vocab_size, smoothing)


def reference(
    x_BLM: jax.Array,
    table_VM: jax.Array,
    target_BL: jax.Array,
    real_BL: jax.Array,
    vocab_size: int,
    smoothing: float,
) -> jax.Array:
    logits_BLV = jnp.matmul(x_BLM, table_VM[:vocab_size].T, preferred_element_type=jnp.float32)
    wanted_BLV = optax.smooth_labels(jax.nn.one_hot(target_BL, vocab_size), smoothing)
    return jnp.where(real_BL, optax.softmax_cross_entropy(logits_BLV, wanted_BLV), 0).sum()


def _chunked(
    x_BLM: jax.Array,
    table_VM: jax.Array,
    target_BL: jax.Array,
    real_BL: jax.Array,
    vocab_size: int,
    smoothing: float,
) -> jax.Array:
    # Whole rows, spread as routing groups are: over every axis that splits tokens.
    x_BLM = constrain(x_BLM, "group", None, None)
    target_BL, real_BL = (constrain(a, "group", None) for a in (target_BL, real_BL))
    # The logits enter the second term linearly, so it needs only one row for each token.
    exact_VM = table_VM.astype(jnp.float32)
    mean_M = (jnp.arange(len(table_VM)) < vocab_size) / vocab_size @ exact_VM
    wanted_BLM = (1 - smoothing) * exact_VM[target_BL] + smoothing * mean_M
    wanted = jnp.where(real_BL[..., None], x_BLM * wanted_BLM, 0).sum()
    return _log_partition_sum(vocab_size, x_BLM, table_VM, real_BL) - wanted


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_partition_sum(
    vocab_size: int, x_BLM: jax.Array, table_VM: jax.Array, real_BL: jax.Array
) -> jax.Array:
    return _forward(vocab_size, x_BLM, table_VM, real_BL)[0]


def _forward(
    vocab_size: int, x_BLM: jax.Array, table_VM: jax.Array, real_BL: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """The result is one number, so its gradients can be had while each chunk is at hand."""
    (B, L, M), V, dtype = x_BLM.shape, len(table_VM), x_BLM.dtype
    count = chunk_count(B, L, M, V)
    dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)

    def chunk(dtable_VM: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        x_NM, real_N1 = inputs
        logits_NV = constrain(
            jnp.einsum("NM,VM->NV", x_NM, table_VM, preferred_element_type=jnp.float32),
            "group",
            "vocab",
        )
        if vocab_size < V:
            logits_NV = jnp.where(jnp.arange(V) < vocab_size, logits_NV, -jnp.inf)
        top_N1 = logits_NV.max(1, keepdims=True)
        odds_NV = jnp.exp(logits_NV - top_N1)
        total_N1 = odds_NV.sum(1, keepdims=True)
        scale_N1, odds_NV = real_N1 / total_N1, odds_NV.astype(dtype)
        dtable_VM += dot(odds_NV.T, (x_NM * scale_N1).astype(dtype))
        dx_NM = (dot(odds_NV, table_VM) * scale_N1).astype(dtype)
        return dtable_VM, (jnp.where(real_N1, top_N1 + jnp.log(total_N1), 0), dx_NM)

    def chunks(a: jax.Array) -> jax.Array:  # cut along L, so that each spans all devices
        a = a.reshape(B, count, L // count, -1).swapaxes(0, 1).reshape(count, B * L // count, -1)
        return constrain(a, None, "group", None)

    dtable_VM, (log_partition, dx) = jax.lax.scan(
        chunk, jnp.zeros((V, M), jnp.float32), (chunks(x_BLM), chunks(real_BL))
    )
    dx_BLM = dx.reshape(count, B, L // count, M).swapaxes(0, 1).reshape(B, L, M)
    return log_partition.sum(), (dx_BLM, dtable_VM.astype(dtype))


def _backward(
    vocab_size: int, grads: tuple[jax.Array, jax.Array], scale: jax.Array
) -> tuple[jax.Array | None, ...]:
    return *((grad * scale).astype(grad.dtype) for grad in grads), None


_log_partition_sum.defvjp(_forward, _backward)


def chunk_count(rows: int, length: int, width: int, vocab_size: int) -> int:
    """Into how many parts the rows are cut, so that the logits of one are few enough to hold."""
    most = choice.loss_chunk(target_platform())
    tokens = rows * length / shard_count("group")
    # A chunk of few tokens would spend its time on reading and writing the table.
    wanted = min(tokens * vocab_size / shard_count("vocab") / most, tokens / max(width, 256))
    return next((n for n in range(1, length) if length % n == 0 and n >= wanted), length)


FORMS: dict[str, Callable[..., jax.Array]] = {
    "reference": reference,
    "chunked": _chunked,
    "native": functools.partial(native.cross_entropy_sum, reference),
}
