"""Multi-head attention."""

from typing import NamedTuple

import jax
from flax import nnx

from gshard_moe.config import ModelConfig
from gshard_moe.kernels import linear
from gshard_moe.kernels.attention import attend
from gshard_moe.kernels.masks import Mask
from gshard_moe.layers.weights import weight
from gshard_moe.sharding import constrain


class KeyValue(NamedTuple):
    key_BNDT: jax.Array  # as the product reads it, or each step of decoding would transpose it
    value_BNTD: jax.Array

    def write(self, new: "KeyValue", start: jax.Array) -> "KeyValue":
        """This cache with `new` at positions from `start`."""
        return KeyValue(
            jax.lax.dynamic_update_slice_in_dim(self.key_BNDT, new.key_BNDT, start, 3),
            jax.lax.dynamic_update_slice_in_dim(self.value_BNTD, new.value_BNTD, start, 2),
        )


class Attention(nnx.Module):
    """Keys and values are projected apart from queries, so that decoding can keep them."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        M, inner = config.width, config.attention_width
        self.heads = config.heads
        self.fused = config.fused_attention
        self.wq = weight(rngs, (M, inner), ("weight_embed", "heads"), fan_in=M)
        self.wk = weight(rngs, (M, inner), ("weight_embed", "heads"), fan_in=M)
        self.wv = weight(rngs, (M, inner), ("weight_embed", "heads"), fan_in=M)
        self.wo = weight(rngs, (inner, M), ("heads", "weight_embed"), fan_in=inner)

    def key_value(self, x_BTM: jax.Array) -> KeyValue:
        key_BNTD, value_BNTD = (  # each query needs them at all positions
            constrain(self._project(x_BTM, w), "batch", "heads", None, None)
            for w in (self.wk, self.wv)
        )
        return KeyValue(key_BNTD.mT, value_BNTD)

    def __call__(self, x_BLM: jax.Array, seen: KeyValue, mask: Mask, train: bool) -> jax.Array:
        B, L, _ = x_BLM.shape
        query_BNLD = self._project(x_BLM, self.wq)
        # Only training has rows of the lengths that the accelerators' kernels ask for.
        y_BNLD = attend(query_BNLD, *seen, mask, fused=train and self.fused)
        y_BLM = linear(y_BNLD.swapaxes(1, 2).reshape(B, L, -1), self.wo[...])
        return constrain(y_BLM, "batch", "length", "embed")

    def _project(self, x_BLM: jax.Array, w: nnx.Param) -> jax.Array:
        y_BLND = linear(x_BLM, w[...]).reshape(*x_BLM.shape[:2], self.heads, -1)
        return constrain(y_BLND.swapaxes(1, 2), "batch", "heads", "length", None)
