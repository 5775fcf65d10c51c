"""The vocabulary loss. Its gradients are made while each chunk of logits is at hand."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.kernels.native import library

_CHUNK = 512  # tokens: enough to pay for reading the table


def cross_entropy_sum(
    x_BLM: jax.Array,
    table_VM: jax.Array,
    target_BL: jax.Array,
    real_BL: jax.Array,
    vocab_size: int,
    smoothing: float,
) -> jax.Array:
    x_NM, table_VM = x_BLM.reshape(-1, x_BLM.shape[-1]), table_VM.astype(jnp.float32)
    target_N, real_N = target_BL.ravel().astype(jnp.int32), real_BL.ravel().astype(bool)
    return _loss(vocab_size, float(smoothing), x_NM, table_VM, target_N, real_N)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loss(vocab_size: int, smoothing: float, *inputs: jax.Array) -> jax.Array:
    return _run(vocab_size, smoothing, inputs, [])[0]


def _forward(vocab_size: int, smoothing: float, *inputs: jax.Array) -> tuple[jax.Array, Any]:
    return _run(vocab_size, smoothing, inputs, [library.like(x) for x in inputs[:2]])


def _backward(vocab_size: int, smoothing: float, grads: Any, scale: jax.Array) -> tuple[Any, ...]:
    return *((grad * scale).astype(grad.dtype) for grad in grads), None, None


_loss.defvjp(_forward, _backward)


def _run(
    vocab_size: int, smoothing: float, inputs: tuple[jax.Array, ...], gradients: list[Any]
) -> tuple[jax.Array, list[jax.Array]]:
    N = len(inputs[0])
    stride = 16 * (-(-vocab_size // 16) | 1)  # an odd number of cache lines spreads rows over sets
    results = [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((N,), (min(N, _CHUNK), stride))]
    loss_N, _, *grads = library.call(
        "cross_entropy", results + gradients, *inputs, vocab_size=vocab_size, smoothing=smoothing
    )
    return loss_N.sum(), grads
