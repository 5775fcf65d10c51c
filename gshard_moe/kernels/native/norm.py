"""RMS normalisation. The backward pass needs only the input."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.kernels.native import library

_PART = 256  # rows in one term of the scale's gradient


def rms_norm(x: jax.Array, scale_M: jax.Array, epsilon: float) -> jax.Array:
    x_NM = x.reshape(-1, x.shape[-1])
    return _norm(x_NM, scale_M.astype(jnp.float32), epsilon).reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _norm(x_NM: jax.Array, scale_M: jax.Array, epsilon: float) -> jax.Array:
    return library.call("rms_norm", library.like(x_NM), x_NM, scale_M, epsilon=epsilon)


def _backward(epsilon: float, inputs: Any, dy_NM: jax.Array) -> tuple[jax.Array, jax.Array]:
    N, M = dy_NM.shape
    results = library.like(dy_NM), jax.ShapeDtypeStruct((-(-N // _PART), M), jnp.float32)
    dx_NM, term_PM = library.call("rms_norm_backward", results, *inputs, dy_NM, epsilon=epsilon)
    return dx_NM, term_PM.sum(0)


_norm.defvjp(lambda x, scale, epsilon: (_norm(x, scale, epsilon), (x, scale)), _backward)
