"""Losses over the vocabulary. Their gradients are made while each chunk of logits is at hand."""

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
    loss = _loss("cross_entropy", reference, 1, vocab_size=vocab_size, smoothing=float(smoothing))
    target_N, real_N = target_BL.ravel().astype(jnp.int32), real_BL.ravel().astype(bool)
    return loss(*_operands(x_BLM, table_VM), target_N, real_N)


def divergence_sum(
    reference: Function,
    x_BLM: jax.Array,
    table_VM: jax.Array,
    teacher_BLK: jax.Array,
    teacher_VK: jax.Array,
    real_BL: jax.Array,
    vocab_size: int,
) -> jax.Array:
    loss = _loss("divergence", reference, 2, vocab_size=vocab_size)
    teacher = _operands(teacher_BLK.astype(x_BLM.dtype), teacher_VK)
    return loss(*_operands(x_BLM, table_VM), *teacher, real_BL.ravel().astype(bool))


def _operands(x_BLM: jax.Array, table_VM: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x_BLM.reshape(-1, x_BLM.shape[-1]), table_VM.astype(jnp.float32)


def _loss(name: str, reference: Function, models: int, **options: Any) -> Function:
    """A kernel that holds the logits of so many `models`. Its first two inputs have gradients."""
    stride = 16 * (-(-options["vocab_size"] // 16) | 1)  # odd cache lines spread rows over sets

    def run(inputs: tuple[jax.Array, ...], gradients: list[Any]) -> tuple[jax.Array, Any]:
        N = len(inputs[0])
        shapes = (N,), (models, min(N, _CHUNK), stride)
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        loss_N, _, *grads = library.call(name, results + gradients, *inputs, **options)
        return loss_N.sum(), tuple(grads)

    def forward(*primals: Any) -> tuple[jax.Array, Any]:
        inputs = [primal.value for primal in primals]
        count = 2 if primals[1].perturbed else 1  # a frozen table needs no gradient

        def with_gradients(*inputs: jax.Array) -> tuple[jax.Array, Any]:
            return run(inputs, [library.like(x) for x in inputs[:count]])

        plain = jax.value_and_grad(functools.partial(reference, **options), tuple(range(count)))
        value, grads = derived_as(plain, with_gradients, *inputs)
        return value, (*grads, *(None for _ in inputs[count:]))

    loss = jax.custom_vjp(lambda *inputs: run(inputs, [])[0])
    loss.defvjp(forward, _backward, symbolic_zeros=True)
    return loss


def _backward(grads: Any, scale: jax.Array) -> Any:
    return jax.tree.map(lambda grad: (grad * scale).astype(grad.dtype), grads)
