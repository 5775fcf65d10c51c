"""RMS normalisation. The backward pass needs only the input."""

import jax
import jax.numpy as jnp

from gshard_moe.kernels.native import library

_PART = 256  # rows in one term of the scale's gradient


def forward(x_NM: jax.Array, scale_M: jax.Array, *, epsilon: float) -> jax.Array:
    return library.call("rms_norm", library.like(x_NM), x_NM, scale_M, epsilon=epsilon)


def backward(
    x_NM: jax.Array, scale_M: jax.Array, dy_NM: jax.Array, *, epsilon: float
) -> tuple[jax.Array, jax.Array]:
    N, M = dy_NM.shape
    results = library.like(dy_NM), jax.ShapeDtypeStruct((-(-N // _PART), M), jnp.float32)
    inputs = x_NM, scale_M, dy_NM
    dx_NM, term_PM = library.call("rms_norm_backward", results, *inputs, epsilon=epsilon)
    return dx_NM, term_PM.sum(0)
