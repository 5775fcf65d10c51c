"""RMS normalisation over the last axis, computed in float32."""

import jax
import jax.numpy as jnp

from gshard_moe.kernels import choice
from gshard_moe.kernels.native import norm as native

_EPSILON = 1e-6


def rms_norm(x: jax.Array, scale_M: jax.Array) -> jax.Array:
    return FORMS[choice.rows(x.dtype)](x, scale_M, _EPSILON)


def reference(x: jax.Array, scale_M: jax.Array, epsilon: float) -> jax.Array:
    exact = x.astype(jnp.float32)
    mean_square = jnp.square(exact).mean(-1, keepdims=True)
    return (exact * (jax.lax.rsqrt(mean_square + epsilon) * scale_M)).astype(x.dtype)


FORMS = {"reference": reference, "native": native.rms_norm}
