"""Multi-head attention. N counts the heads of queries, or the fewer ones of keys and values."""

import functools
from typing import NamedTuple

import jax
from flax import nnx
from jax.typing import DTypeLike

from gshard_moe.config import ModelConfig
from gshard_moe.kernels import linear
from gshard_moe.kernels.attention import attend
from gshard_moe.kernels.cache import Cache, View, empty_cache
from gshard_moe.kernels.masks import Mask
from gshard_moe.layers.noise import dropout, split_rows
from gshard_moe.layers.norm import Norm
from gshard_moe.layers.positions import Rotation, rotary_frequencies
from gshard_moe.layers.weights import bias, biased, weight
from gshard_moe.sharding import constrain


class KeyValue(NamedTuple):
    key_BNDT: jax.Array
    value_BNTD: jax.Array

    def by_position(self) -> tuple[jax.Array, jax.Array]:
        """Both as [B,T,N,D], for a cache."""
        return self.key_BNDT.mT.swapaxes(1, 2), self.value_BNTD.swapaxes(1, 2)


class Attention(nnx.Module):
    """Keys and values are projected apart from queries, so that decoding can keep them."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, cross: bool = False) -> None:
        M, self.sizes = config.width, config.attention
        inner, kv_inner, D = self.sizes.width, self.sizes.kv_width, self.sizes.head_size
        is_rotary = config.switches.positions == "rotary"
        self.frequencies = rotary_frequencies(config) if is_rotary else None
        self.dropout = config.attention_dropout
        self.fused = config.fused_attention
        self.scales_scores = config.switches.scales_scores
        # Where nothing divides the scores, the queries start out that much smaller.
        query_fan_in = M if self.scales_scores else M * D
        self.wq = weight(rngs, (M, inner), ("weight_embed", "heads"), fan_in=query_fan_in)
        self.wk = weight(rngs, (M, kv_inner), ("weight_embed", "heads"), fan_in=M)
        self.wv = weight(rngs, (M, kv_inner), ("weight_embed", "heads"), fan_in=M)
        self.wo = weight(rngs, (inner, M), ("heads", "weight_embed"), fan_in=inner)
        biases = config.switches.biases
        self.bq = bias((inner,), ("heads",)) if biases else None
        self.bk = bias((kv_inner,), ("heads",)) if biases else None
        self.bv = bias((kv_inner,), ("heads",)) if biases else None
        self.bo = bias((M,), (None,)) if biases else None
        has_norms = config.switches.qk_norm and not cross
        self.query_norm = Norm(config, D) if has_norms else None
        self.key_norm = Norm(config, D) if has_norms else None
        if self.query_norm and not self.scales_scores:
            self.query_norm.scale[...] *= D**-0.5

    def rotation(self, position_BL: jax.Array) -> Rotation | None:
        """For attention to a sentence's own tokens, if positions are rotary."""
        return Rotation.at(position_BL, self.frequencies) if self.frequencies else None

    def key_value(self, x_BTM: jax.Array, rotation: Rotation | None = None) -> KeyValue:
        key_BNTD = self._project(x_BTM, self.wk, self.bk, self.key_norm, rotation)
        value_BNTD = self._project(x_BTM, self.wv, self.bv)
        key_BNTD, value_BNTD = (  # each query needs them at all positions
            constrain(x_BNTD, "batch", "heads", None, None) for x_BNTD in (key_BNTD, value_BNTD)
        )
        return KeyValue(key_BNTD.mT, value_BNTD)

    def __call__(
        self,
        x_BLM: jax.Array,
        seen: KeyValue,
        mask: Mask,
        key_B: jax.Array | None,
        bias_NLT: jax.Array | None = None,
        rotation: Rotation | None = None,
    ) -> jax.Array:
        """Trains if given keys, from which it derives its own."""
        noise = None
        if key_B is not None and self.dropout:
            noise = functools.partial(dropout, rate=self.dropout, key_B=split_rows(key_B, (1,))[0])
        # Only training has rows of the lengths that the accelerators' kernels ask for.
        fused = key_B is not None and self.fused
        y_BNLD = attend(self._query(x_BLM, rotation), *seen, mask, fused, bias_NLT, noise)
        return self._output(y_BNLD.swapaxes(1, 2))

    def empty_cache(self, slots: int, places: int, dtype: DTypeLike) -> Cache:
        return empty_cache(slots, places, self.sizes.kv_heads, self.sizes.head_size, dtype)

    def to_cache(
        self, x_BKM: jax.Array, cache: Cache, view: View, rotation: Rotation | None = None
    ) -> jax.Array:
        """Attends from one position of each beam."""
        return self._output(cache.attend(self._query(x_BKM, rotation).swapaxes(1, 2), view))

    def _query(self, x_BLM: jax.Array, rotation: Rotation | None) -> jax.Array:
        query_BNLD = self._project(x_BLM, self.wq, self.bq, self.query_norm, rotation)
        # Every kernel scales the scores.
        return query_BNLD if self.scales_scores else query_BNLD * query_BNLD.shape[-1] ** 0.5

    def _output(self, y_BLND: jax.Array) -> jax.Array:
        y_BLM = linear(y_BLND.reshape(*y_BLND.shape[:2], -1), self.wo[...])
        return constrain(biased(y_BLM, self.bo), "batch", "length", "embed")

    def _project(
        self,
        x_BLM: jax.Array,
        w: nnx.Param,
        b: nnx.Param | None,
        norm: Norm | None = None,
        rotation: Rotation | None = None,
    ) -> jax.Array:
        y_BLND = biased(linear(x_BLM, w[...]), b).reshape(
            *x_BLM.shape[:2], -1, self.sizes.head_size
        )
        y_BLND = norm(y_BLND) if norm else y_BLND
        y_BLND = rotation(y_BLND) if rotation else y_BLND
        return constrain(y_BLND.swapaxes(1, 2), "batch", "heads", "length", None)
