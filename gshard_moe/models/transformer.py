"""The translator and the language model."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from gshard_moe.config import ModelConfig
from gshard_moe.kernels.choice import with_dtype
from gshard_moe.kernels.masks import Segments
from gshard_moe.layers.block import Context
from gshard_moe.layers.embedding import Embedding
from gshard_moe.layers.noise import split_rows
from gshard_moe.layers.stack import Stack
from gshard_moe.routing import Languages, RouterStats


class Seq2Seq(nnx.Module):
    """The encoder-decoder Transformer."""

    def __init__(
        self, config: ModelConfig, source_size: int, target_size: int | None, rngs: nnx.Rngs
    ) -> None:
        """Without a `target_size`, both sides share one table."""
        config = with_dtype(config)
        self.embedding = Embedding(config, target_size or source_size, rngs)
        self.source_embedding = (
            Embedding(config, source_size, rngs, writes=False) if target_size else None
        )
        self.encoder = Stack(config, "encoder", cross=False, rngs=rngs)
        self.decoder = Stack(config, "decoder", cross=True, rngs=rngs)

    def __call__(
        self, batch: Mapping[str, jax.Array], key_B: jax.Array | None = None
    ) -> tuple[jax.Array, dict[str, RouterStats]]:
        """The decoder's output for `embedding.logits`, and each side's routing statistics.

        `batch` holds packed rows, as `to_batch` makes them. With a key for each
        row the model trains; without, it is deterministic.
        """
        source_key, target_key = (None, None) if key_B is None else split_rows(key_B, (2,))
        source_BT, target_BL = batch["source_segment"], batch["target_segment"]
        languages = languages_of(batch)
        memory_BTM, source_stats = self.encode_rows(
            batch["source"], source_BT, batch["source_position"], source_key, languages
        )
        context = Context(
            padding_BL=target_BL == 0,
            position_BL=batch["target_position"],
            mask=Segments(target_BL, target_BL, causal=True),
            memory_BTM=memory_BTM,
            memory_mask=Segments(target_BL, source_BT),
            languages=languages,
        )
        x_BLM = self.embedding.rows(batch["target_input"], batch["target_position"])
        y_BLM, target_stats = self.decoder(x_BLM, context, target_key)
        stats = {"source": source_stats, "target": target_stats}
        return y_BLM, {side: found for side, found in stats.items() if found}

    def rebalance(self, routers: Mapping[str, RouterStats]) -> None:
        for side, stats in routers.items():
            (self.encoder if side == "source" else self.decoder).rebalance(stats)

    def encode_rows(
        self,
        token_BL: jax.Array,
        segment_BL: jax.Array,
        position_BL: jax.Array,
        key_B: jax.Array | None = None,
        languages: Languages | None = None,
    ) -> tuple[jax.Array, RouterStats | None]:
        x_BLM = (self.source_embedding or self.embedding).rows(token_BL, position_BL)
        mask = Segments(segment_BL, segment_BL)
        context = Context(segment_BL == 0, position_BL, mask, languages=languages)
        return self.encoder(x_BLM, context, key_B)


class LanguageModel(nnx.Module):
    """The decoder-only Transformer: a language model, or with prompts in its rows a translator."""

    source_embedding = None

    def __init__(self, config: ModelConfig, vocab_size: int, rngs: nnx.Rngs) -> None:
        config = with_dtype(config)
        self.embedding = Embedding(config, vocab_size, rngs)
        self.decoder = Stack(config, "decoder", cross=False, rngs=rngs)

    def __call__(
        self, batch: Mapping[str, jax.Array], key_B: jax.Array | None = None
    ) -> tuple[jax.Array, dict[str, RouterStats]]:
        """Takes and returns what `Seq2Seq` does."""
        target_BL, position_BL = batch["target_segment"], batch["target_position"]
        segment_BL = jnp.where(target_BL > 0, target_BL, batch.get("source_segment", 0))
        mask = Segments(segment_BL, segment_BL, causal=True)
        context = Context(segment_BL == 0, position_BL, mask, languages=languages_of(batch))
        x_BLM = self.embedding.rows(batch["target_input"], position_BL)
        y_BLM, stats = self.decoder(x_BLM, context, key_B)
        return y_BLM, {"target": stats} if stats else {}

    def rebalance(self, routers: Mapping[str, RouterStats]) -> None:
        for stats in routers.values():
            self.decoder.rebalance(stats)


def languages_of(batch: Mapping[str, jax.Array]) -> Languages | None:
    """A batch holds them if the model's router uses them."""
    if "target_language" not in batch:
        return None
    return Languages(batch["source_language"], batch["target_language"])
