"""The decoder-only Transformer. It reads the target side of a batch."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from gshard_moe.config import ModelConfig
from gshard_moe.kernels.choice import with_dtype
from gshard_moe.kernels.masks import Segments
from gshard_moe.layers.block import Context
from gshard_moe.layers.embedding import Embedding
from gshard_moe.layers.stack import CachedStack, Stack
from gshard_moe.models.languages import languages_of
from gshard_moe.routing import Languages, RouterStats


class LanguageModel(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, rngs: nnx.Rngs) -> None:
        config = with_dtype(config)
        self.embedding = Embedding(config, vocab_size, rngs)
        self.decoder = Stack(config, "decoder", cross=False, rngs=rngs)

    def __call__(
        self, batch: Mapping[str, jax.Array], key_B: jax.Array | None = None
    ) -> tuple[jax.Array, dict[str, RouterStats]]:
        """As `Seq2Seq`."""
        segment_BL = batch["target_segment"]
        mask = Segments(segment_BL, segment_BL, causal=True)
        context = Context(segment_BL == 0, mask, languages=languages_of(batch))
        x_BLM = self.embedding.rows(batch["target_input"], batch["target_position"])
        y_BLM, stats = self.decoder(x_BLM, context, key_B)
        return y_BLM, {"target": stats} if stats else {}

    def rebalance(self, routers: Mapping[str, RouterStats]) -> None:
        for stats in routers.values():
            self.decoder.rebalance(stats)

    def start_decoding(
        self, rows: int, steps: int, languages: Languages | None = None
    ) -> tuple[Callable[..., tuple[jax.Array, Any]], Any]:
        """A `sampling.Step` and its empty cache."""
        decoder = CachedStack(self.decoder)

        def step(token_B: jax.Array, position: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
            mask_B1T = jnp.broadcast_to(jnp.arange(steps) <= position, (rows, 1, steps))
            context = Context(jnp.zeros((rows, 1), bool), mask_B1T, languages=languages)
            y_B1M, cache = decoder(self.embedding(token_B[:, None], position), context, cache)
            return self.embedding.logits(y_B1M)[:, 0], cache

        return step, decoder.empty_cache(rows, steps, self.embedding.dtype)
