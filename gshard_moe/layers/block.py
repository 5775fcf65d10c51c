"""One Transformer layer, for encoders and decoders."""

from typing import NamedTuple

import jax
from flax import nnx

from gshard_moe.config import ModelConfig
from gshard_moe.kernels.cache import Cache, View
from gshard_moe.kernels.masks import Mask
from gshard_moe.layers.attention import Attention, KeyValue
from gshard_moe.layers.feed_forward import FeedForward
from gshard_moe.layers.moe import MoE
from gshard_moe.layers.noise import dropout
from gshard_moe.layers.norm import Norm
from gshard_moe.routing import Languages, RouterStats

KEYS_PER_BLOCK = 4


class Context(NamedTuple):
    """What all blocks of a stack are told about the batch."""

    padding_BL: jax.Array
    position_BL: jax.Array  # within each sentence
    mask: Mask
    memory_BTM: jax.Array | None = None  # the encoder's output
    memory_mask: Mask | None = None
    languages: Languages | None = None
    bias_NLT: jax.Array | None = None  # of relative positions; it may have a leading B


class BlockCache(NamedTuple):
    """What a block keeps between steps of decoding."""

    own: Cache
    memory: Cache | None


def _feed_forward(config: ModelConfig, sparse: bool, rngs: nnx.Rngs) -> FeedForward | MoE:
    hidden = config.expert_width if sparse else config.hidden
    biases = config.switches.biases
    if not sparse or config.num_experts == 1:
        return FeedForward(config.width, hidden, config.activation, rngs, biases=biases)
    return MoE(
        config.width,
        hidden,
        config.num_experts,
        routing=config.routing,
        activation=config.activation,
        shared_experts=config.shared_experts,
        biases=biases,
        rngs=rngs,
    )


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, *, cross: bool, sparse: bool, rngs: nnx.Rngs) -> None:
        """`cross` adds attention to the encoder; `sparse` marks a place for experts."""
        self.dropout = config.dropout
        self.norm_first = config.switches.norm_first
        self.attention_norm = Norm(config)
        self.attention = Attention(config, rngs)
        self.cross_norm = Norm(config) if cross else None
        self.cross = Attention(config, rngs, cross=True) if cross else None
        self.feed_forward_norm = Norm(config)
        self.feed_forward = _feed_forward(config, sparse, rngs)

    def __call__(
        self, x_BLM: jax.Array, context: Context, keys: jax.Array | None = None
    ) -> tuple[jax.Array, RouterStats | None]:
        """Trains if given `keys`, of shape [KEYS_PER_BLOCK, B]."""
        own_key, cross_key, out_key, gate_key = [None] * KEYS_PER_BLOCK if keys is None else keys

        x_BLM, _ = self._attend(x_BLM, context, own_key)
        if self.cross and self.cross_norm:
            assert context.memory_BTM is not None and context.memory_mask is not None
            seen = self.cross.key_value(context.memory_BTM)
            h_BLM = self._enter(self.cross_norm, x_BLM)
            h_BLM = self.cross(h_BLM, seen, context.memory_mask, cross_key)
            x_BLM = self._leave(self.cross_norm, x_BLM, h_BLM, cross_key)

        return self._finish(x_BLM, context.padding_BL, context.languages, gate_key, out_key)

    def read(self, x_RLM: jax.Array, context: Context) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The output for prompts, and the keys and values that a cache keeps of them."""
        x_RLM, seen = self._attend(x_RLM, context)
        return self._finish(x_RLM, context.padding_BL, context.languages)[0], *seen.by_position()

    def step(
        self,
        x_BKM: jax.Array,
        cache: BlockCache,
        own: View,
        memory: View | None,
        languages: Languages | None,
    ) -> tuple[jax.Array, BlockCache]:
        """Decodes one position of each beam."""
        h_BKM = self._enter(self.attention_norm, x_BKM)
        rotation = self.attention.rotation(own.place_B[:, None])
        new = self.attention.key_value(h_BKM, rotation).by_position()
        cache = cache._replace(own=cache.own.append(*new, own))
        h_BKM = self.attention.to_cache(h_BKM, cache.own, own, rotation)
        x_BKM = self._leave(self.attention_norm, x_BKM, h_BKM)

        if self.cross and self.cross_norm:
            assert cache.memory and memory
            h_BKM = self.cross.to_cache(self._enter(self.cross_norm, x_BKM), cache.memory, memory)
            x_BKM = self._leave(self.cross_norm, x_BKM, h_BKM)

        return self._finish(x_BKM, ~own.live_BK, languages)[0], cache

    def _attend(
        self, x_BLM: jax.Array, context: Context, key_B: jax.Array | None = None
    ) -> tuple[jax.Array, KeyValue]:
        """The sublayer in which whole rows attend to themselves."""
        h_BLM = self._enter(self.attention_norm, x_BLM)
        rotation = self.attention.rotation(context.position_BL)
        seen = self.attention.key_value(h_BLM, rotation)
        h_BLM = self.attention(h_BLM, seen, context.mask, key_B, context.bias_NLT, rotation)
        return self._leave(self.attention_norm, x_BLM, h_BLM, key_B), seen

    def _finish(
        self,
        x_BLM: jax.Array,
        padding_BL: jax.Array,
        languages: Languages | None,
        gate_key: jax.Array | None = None,
        out_key: jax.Array | None = None,
    ) -> tuple[jax.Array, RouterStats | None]:
        """The feed-forward sublayer."""
        h_BLM, stats = self._enter(self.feed_forward_norm, x_BLM), None
        if isinstance(self.feed_forward, MoE):
            h_BLM, stats = self.feed_forward(
                h_BLM, padding_BL, train=gate_key is not None, key=gate_key, languages=languages
            )
        else:
            h_BLM = self.feed_forward(h_BLM)
        return self._leave(self.feed_forward_norm, x_BLM, h_BLM, out_key), stats

    def _enter(self, norm: Norm, x_BLM: jax.Array) -> jax.Array:
        """What a sublayer reads."""
        return norm(x_BLM) if self.norm_first else x_BLM

    def _leave(
        self, norm: Norm, x_BLM: jax.Array, h_BLM: jax.Array, key_B: jax.Array | None = None
    ) -> jax.Array:
        """The residual stream with a sublayer's output."""
        x_BLM += dropout(h_BLM, self.dropout, key_B)
        return x_BLM if self.norm_first else norm(x_BLM)
