"""The vocabulary loss. Its gradients are made while each chunk of logits is at hand."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.kernels.derivatives import Function, derived_as
from gshard_moe.kernels.native import library

_CHUNK = 512  # tokens: enough to pay for reading the table


def cross_entropy_sum(
    reference: Function,
    x_BLM: jax.Array,
    table_VM: jax.Array,
    target_BL: jax.Array,
    real_BL: jax.Array,
    vocab_size: int,
    smoothing: float,
) -> jax.Array:
    x_NM, table_VM = x_BLM.reshape(-1, x_BLM.shape[-1]), table_VM.astype(jnp.float32)
    target_N, real_N = target_BL.ravel().astype(jnp.int32), real_BL.ravel().astype(bool)
    options: dict[str, Any] = {"vocab_size": vocab_size, "smoothing": float(smoothing)}

    def value(*inputs: jax.Array) -> jax.Array:
        return _run(inputs, [], **options)[0]

    def with_gradients(*inputs: jax.Array) -> tuple[jax.Array, Any]:
        return _run(inputs, [library.like(x) for x in inputs[:2]], **options)

    plain = jax.value_and_grad(functools.partial(reference, **options), (0, 1))
    loss = jax.custom_vjp(value)
    loss.defvjp(functools.partial(derived_as, plain, with_gradients), _backward)
    return loss(x_NM, table_VM, target_N, real_N)


def _backward(grads: Any, scale: jax.Array) -> tuple[Any, ...]:
    return *((grad * scale).astype(grad.dtype) for grad in grads), None, None


def _run(
    inputs: tuple[jax.Array, ...], gradients: list[Any], vocab_size: int, smoothing: float
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    N = len(inputs[0])
    stride = 16 * (-(-vocab_size // 16) | 1)  # an odd number of cache lines spreads rows over sets
    results = [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((N,), (min(N, _CHUNK), stride))]
    loss_N, _, *grads = library.call(
        "cross_entropy", results + gradients, *inputs, vocab_size=vocab_size, smoothing=smoothing
    )
    return loss_N.sum(), tuple(grads)
