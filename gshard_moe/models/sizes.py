"""Counting the useful work in a step."""

import math
import operator
from collections.abc import Callable, Collection
from typing import Any, get_args

import jax

from gshard_moe.config import Config, ModelConfig
from gshard_moe.config.model import StackName
from gshard_moe.config.run import AdaptedPart
from gshard_moe.models import VocabSizes


def moe_layers(model: ModelConfig) -> int:
    return sum(len(moe_layer_names(model, side)) for side in ("source", "target"))


def moe_layer_names(model: ModelConfig, side: str) -> list[str]:
    """Names such as `encoder_2`, for the `source` or `target` side. Layers count from 1."""
    stack: StackName = "encoder" if side == "source" else "decoder"
    layers = getattr(model, f"{stack}_layers") if model.has_experts(stack) else 0
    return [f"{stack}_{n}" for n in range(model.moe_every, layers + 1, model.moe_every)]


def parameters(weights: Any) -> int:
    return sum(math.prod(x.shape) for x in jax.tree.leaves(weights))


def idle_parameters(model: ModelConfig) -> int:
    """The number of parameters in the experts that one token does not visit."""
    idle = moe_layers(model) * (model.num_experts - model.routing.top_k)
    return idle * (3 if model.is_gated else 2) * model.width * model.expert_width


def active_size(model: ModelConfig) -> int:
    """The parameters that multiply a token, without the embeddings and the routers."""
    return _by_weights(model, VocabSizes(0), operator.mul)


def step_flops(config: Config, vocab: VocabSizes) -> int:
    """Of the matrix products on full rows, without routers and dispatch.

    The backward pass takes twice the forward one's, but LoRA's frozen weights need no gradient.
    """
    frozen = _by_weights(config.model, vocab, operator.mul) if config.train.lora.rank else 0
    return 3 * forward_flops(config, vocab) - 2 * frozen * _tokens(config)


def forward_flops(config: Config, vocab: VocabSizes) -> int:
    model, lora = config.model, config.train.lora
    products = _by_weights(model, vocab, operator.mul)
    products += _attentions(model) * 2 * model.attention.width * config.data.row_length
    if lora.rank:
        products += lora.rank * _by_weights(model, vocab, operator.add, lora.parts)
    return 2 * products * _tokens(config)


def _tokens(config: Config) -> int:
    return config.data.batch_rows * config.data.row_length


def _by_weights(
    model: ModelConfig,
    vocab: VocabSizes,
    size: Callable[[int, int], int],
    parts: Collection[str] = get_args(AdaptedPart),
) -> int:
    """The sum of `size(inputs, outputs)` over the matrices that multiply a token."""
    M, sizes, places = model.width, model.attention, _expert_places(model)
    matrices = 3 if model.is_gated else 2
    in_places = places * model.active_experts * matrices * size(M, model.expert_width)
    others = (model.encoder_layers + model.decoder_layers - places) * size(M, model.hidden)
    of_experts = in_places * moe_layers(model) // max(places, 1)
    by_part = {
        "attention": _attentions(model) * 2 * (size(M, sizes.width) + size(M, sizes.kv_width)),
        "feed_forward": matrices * others + in_places - of_experts,
        "experts": of_experts,
        "embeddings": size(M, vocab.target or vocab.source),
    }
    return sum(by_part[part] for part in parts)


def _attentions(model: ModelConfig) -> int:
    return model.encoder_layers + model.decoder_layers * (2 if model.encoder_layers else 1)


def _expert_places(model: ModelConfig) -> int:
    return model.encoder_layers // model.moe_every + model.decoder_layers // model.moe_every
