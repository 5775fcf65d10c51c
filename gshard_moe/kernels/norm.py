"""RMS normalisation over the last axis, computed in float32."""

import functools

import jax
import jax.numpy as jnp

from gshard_moe.kernels import choice
from gshard_moe.kernels.derivatives import with_backward
from gshard_moe.kernels.native import norm as native


def rms_norm(x: jax.Array, scale_M: jax.Array, epsilon: float = 1e-6) -> jax.Array:
    return FORMS[choice.rows(x.dtype)](x, scale_M, epsilon)


def reference(x: jax.Array, scale_M: jax.Array, epsilon: float) -> jax.Array:
    exact = x.astype(jnp.float32)
    mean_square = jnp.square(exact).mean(-1, keepdims=True)
    return (exact * (jax.lax.rsqrt(mean_square + epsilon) * scale_M)).astype(x.dtype)


def _native(x: jax.Array, scale_M: jax.Array, epsilon: float) -> jax.Array:
    plain, forward, backward = (
        functools.partial(function, epsilon=epsilon)
        for function in (reference, native.forward, native.backward)
    )
    inputs = x.reshape(-1, x.shape[-1]), scale_M.astype(jnp.float32)
    return with_backward(plain, forward, backward, inputs).reshape(x.shape)


FORMS = {"reference": reference, "native": _native}
