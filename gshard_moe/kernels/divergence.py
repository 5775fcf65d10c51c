"""The divergence of a student from its teacher, without holding all their logits at once."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from gshard_moe.kernels.loss import chunk_count


class OutputLayer(Protocol):
    """A tree of weights."""

    vocab_size: int

    def logits(self, x_BLM: jax.Array) -> jax.Array: ...


Side = tuple[OutputLayer, jax.Array]  # with its input, [B,L,M]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def divergence_sum(
    student: Side, teacher: Side, real_BL: jax.Array, temperature: float
) -> jax.Array:
    """Summed over the real tokens. Only the student has a gradient."""
    return _forward(student, teacher, real_BL, temperature)[0]


def _forward(
    student: Side, teacher: Side, real_BL: jax.Array, temperature: float
) -> tuple[jax.Array, Side]:
    """The result is one number, so its gradients can be had while each chunk is at hand."""
    (layer, x_BLM), (teacher_layer, teacher_BLM) = student, teacher
    B, L, M = x_BLM.shape
    count = chunk_count(B, L, M, layer.vocab_size)

    def chunk(total: OutputLayer, inputs: Any) -> tuple[OutputLayer, Any]:
        x_BCM, teacher_BCM, real_BC = inputs
        value, (dlayer, dx_BCM) = jax.value_and_grad(_whole)(
            (layer, x_BCM), (teacher_layer, teacher_BCM), real_BC, temperature
        )
        return jax.tree.map(jnp.add, total, dlayer), (value, dx_BCM)

    def chunks(a: jax.Array) -> jax.Array:  # cut along L, so that each spans all devices
        return a.reshape(B, count, L // count, *a.shape[2:]).swapaxes(0, 1)

    inputs = chunks(x_BLM), chunks(teacher_BLM), chunks(real_BL)
    dlayer, (values, dx) = jax.lax.scan(chunk, jax.tree.map(jnp.zeros_like, layer), inputs)
    return values.sum(), (dlayer, dx.swapaxes(0, 1).reshape(B, L, M))


def _backward(temperature: float, grads: Side, scale: jax.Array) -> tuple[Side, None, None]:
    return jax.tree.map(lambda grad: (grad * scale).astype(grad.dtype), grads), None, None


divergence_sum.defvjp(_forward, _backward)


def _whole(student: Side, teacher: Side, real_BL: jax.Array, temperature: float) -> jax.Array:
    student_BLV, teacher_BLV = (
        jax.nn.log_softmax(layer.logits(x_BLM) / temperature) for layer, x_BLM in (student, teacher)
    )
    divergence_BL = jnp.sum(jnp.exp(teacher_BLV) * (teacher_BLV - student_BLV), -1)
    return jnp.sum(divergence_BL, where=real_BL)
