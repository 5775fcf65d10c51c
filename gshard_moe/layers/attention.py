"""Multi-head attention."""

from typing import NamedTuple

import jax
from flax import nnx

from gshard_moe.config import ModelConfig
from gshard_moe.kernels import linear
from gshard_moe.kernels.attention import attend
from gshard_moe.kernels.masks import Mask
from gshard_moe.layers.weights import bias, biased, weight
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
        self.scales_scores = config.switches.scales_scores
        # Where nothing divides the scores, the queries start out that much smaller.
        query_fan_in = M if self.scales_scores else M * inner // self.heads
        self.wq = weight(rngs, (M, inner), ("weight_embed", "heads"), fan_in=query_fan_in)
        self.wk = weight(rngs, (M, inner), ("weight_embed", "heads"), fan_in=M)
        self.wv = weight(rngs, (M, inner), ("weight_embed", "heads"), fan_in=M)
        self.wo = weight(rngs, (inner, M), ("heads", "weight_embed"), fan_in=inner)
        biases = config.switches.biases
        self.bq = bias((inner,), ("heads",)) if biases else None
        self.bk = bias((inner,), ("heads",)) if biases else None
        self.bv = bias((inner,), ("heads",)) if biases else None
        self.bo = bias((M,), (None,)) if biases else None

    def key_value(self, x_BTM: jax.Array) -> KeyValue:
        key_BNTD, value_BNTD = (  # each query needs them at all positions
            constrain(self._project(x_BTM, w, b), "batch", "heads", None, None)
            for w, b in ((self.wk, self.bk), (self.wv, self.bv))
        )
        return KeyValue(key_BNTD.mT, value_BNTD)

    def __call__(
        self,
        x_BLM: jax.Array,
        seen: KeyValue,
        mask: Mask,
        train: bool,
        bias_NLT: jax.Array | None = None,
    ) -> jax.Array:
        B, L, _ = x_BLM.shape
        query_BNLD = self._project(x_BLM, self.wq, self.bq)
        if not self.scales_scores:  # every kernel does
            query_BNLD *= query_BNLD.shape[-1] ** 0.5
        # Only training has rows of the lengths that the accelerators' kernels ask for.
        y_BNLD = attend(query_BNLD, *seen, mask, fused=train and self.fused, bias_NLT=bias_NLT)
        y_BLM = linear(y_BNLD.swapaxes(1, 2).reshape(B, L, -1), self.wo[...])
        return constrain(biased(y_BLM, self.bo), "batch", "length", "embed")

    def _project(self, x_BLM: jax.Array, w: nnx.Param, b: nnx.Param | None) -> jax.Array:
        y_BLND = biased(linear(x_BLM, w[...]), b).reshape(*x_BLM.shape[:2], self.heads, -1)
        return constrain(y_BLND.swapaxes(1, 2), "batch", "heads", "length", None)
