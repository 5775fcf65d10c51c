"""The divergence of a student from its teacher, without holding all their logits at once."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from gshard_moe.kernels import choice
from gshard_moe.kernels.logit_chunks import Logits, sum_over_tokens
from gshard_moe.kernels.native import loss as native
from gshard_moe.sharding import constrain


def divergence_sum(
    student: Logits, teacher: Logits, real_BL: jax.Array, vocab_size: int
) -> jax.Array:
    """Kullback-Leibler, summed over the real tokens. Only the student has a gradient."""
    form = FORMS[choice.loss(student.x_BLM.dtype)]
    return form(*student, *jax.lax.stop_gradient(teacher), real_BL, vocab_size)


def reference(
    x_BLM: jax.Array,
    table_VM: jax.Array,
    teacher_BLK: jax.Array,
    teacher_VK: jax.Array,
    real_BL: jax.Array,
    vocab_size: int,
) -> jax.Array:
    student_BLV, teacher_BLV = (
        jax.nn.log_softmax(jnp.matmul(x, table[:vocab_size].T, preferred_element_type=jnp.float32))
        for x, table in ((x_BLM, table_VM), (teacher_BLK, teacher_VK))
    )
    divergence_BL = jnp.sum(jnp.exp(teacher_BLV) * (teacher_BLV - student_BLV), -1)
    return jnp.sum(divergence_BL, where=real_BL)


def _chunked(
    x_BLM: jax.Array,
    table_VM: jax.Array,
    teacher_BLK: jax.Array,
    teacher_VK: jax.Array,
    real_BL: jax.Array,
    vocab_size: int,
) -> jax.Array:
    student = Logits(constrain(x_BLM, "group", None, None), table_VM)
    teacher = Logits(constrain(teacher_BLK, "group", None, None), teacher_VK)
    real_BL = constrain(real_BL, "group", None)
    return sum_over_tokens(_per_token, vocab_size, real_BL, student, teacher)


def _per_token(
    student_NV: jax.Array, teacher_NV: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    student_NV, teacher_NV = jax.nn.log_softmax(student_NV), jax.nn.log_softmax(teacher_NV)
    wanted_NV = jnp.exp(teacher_NV)
    gap_NV = jnp.where(wanted_NV == 0, 0, teacher_NV - student_NV)  # padding has no gap
    value_N1 = jnp.sum(wanted_NV * gap_NV, 1, keepdims=True)
    return value_N1, jnp.exp(student_NV) - wanted_NV, jnp.ones_like(value_N1)


FORMS: dict[str, Callable[..., jax.Array]] = {
    "reference": reference,
    "chunked": _chunked,
    "native": functools.partial(native.divergence_sum, reference),
}
