"""RMS normalisation with a learned scale."""

import jax
import jax.numpy as jnp
from flax import nnx

from gshard_moe.kernels.norm import rms_norm


class Norm(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        rngs.params()  # unused, but a seed's later weights depend on this draw
        self.scale = nnx.Param(jnp.ones(width), logical_axes=(None,))

    def __call__(self, x_BLM: jax.Array) -> jax.Array:
        return rms_norm(x_BLM, self.scale[...])
