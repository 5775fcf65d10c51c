"""RMS normalisation with a learned scale; or layer normalisation, which also centres and shifts."""

import jax
import jax.numpy as jnp
from flax import nnx

from gshard_moe.config import ModelConfig
from gshard_moe.kernels.norm import rms_norm
from gshard_moe.layers.weights import bias


class Norm(nnx.Module):
    def __init__(self, config: ModelConfig, size: int | None = None) -> None:
        size = size or config.width
        self.epsilon = config.switches.norm_epsilon
        self.scale = nnx.Param(jnp.ones(size), logical_axes=(None,))
        self.shift = bias((size,), (None,)) if config.switches.norm == "layer" else None

    def __call__(self, x_BLM: jax.Array) -> jax.Array:
        if self.shift is None:
            return rms_norm(x_BLM, self.scale[...], self.epsilon)
        exact_BLM = x_BLM.astype(jnp.float32)
        centred_BLM = exact_BLM - exact_BLM.mean(-1, keepdims=True)
        y_BLM = rms_norm(centred_BLM, self.scale[...], self.epsilon) + self.shift[...]
        return y_BLM.astype(x_BLM.dtype)
