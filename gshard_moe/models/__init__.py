"""Whole models, put together from layers."""

import functools
from typing import NamedTuple

from flax import nnx

from gshard_moe.config import ModelConfig
from gshard_moe.kernels.choice import with_dtype
from gshard_moe.layers.noise import hash_key
from gshard_moe.models.transformer import LanguageModel, Seq2Seq
from gshard_moe.routing.router import ROUTERS

__all__ = ["LanguageModel", "Model", "Seq2Seq", "VocabSizes", "abstract_model", "build_model"]

Model = Seq2Seq | LanguageModel


class VocabSizes(NamedTuple):
    source: int
    target: int | None = None  # None: the target shares the source's vocabulary and table


def build_model(config: ModelConfig, vocab: VocabSizes, rngs: nnx.Rngs) -> Model:
    """A model with random weights. Without encoder layers it is decoder-only."""
    if config.encoder_layers:
        return Seq2Seq(config, *vocab, rngs)
    return LanguageModel(config, vocab.source, rngs)


def abstract_model(config: ModelConfig, vocab: VocabSizes) -> Model:
    """A model with shapes in place of weights. Callers share it, so it must not be changed."""
    router = ROUTERS[config.routing.router] if config.num_experts > 1 else None
    return _abstract_model(with_dtype(config), vocab, router)


@functools.lru_cache(32)
def _abstract_model(config: ModelConfig, vocab: VocabSizes, router: object) -> Model:
    """`router` only keys the cache, as a notebook may register a new class under an old name."""
    return nnx.eval_shape(lambda: build_model(config, vocab, nnx.Rngs(hash_key(0))))
