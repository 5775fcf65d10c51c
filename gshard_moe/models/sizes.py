"""Counting the useful work in a step."""

import math
from typing import Any

import jax

from gshard_moe.config import Config, ModelConfig
from gshard_moe.config.model import StackName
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
    return idle * _feed_forward(model, model.expert_width)


def step_flops(config: Config, vocab: VocabSizes) -> int:
    """Three times the forward matrix products on full rows, without routers and dispatch."""
    model, length = config.model, config.data.row_length
    sizes = model.attention
    attention = 2 * (sizes.width + sizes.kv_width) * model.width + 2 * sizes.width * length
    dense_layers = model.encoder_layers + model.decoder_layers - _expert_places(model)
    products = (
        (model.encoder_layers + model.decoder_layers * (2 if model.encoder_layers else 1))
        * attention
        + dense_layers * _feed_forward(model, model.hidden)
        + _expert_places(model) * model.active_experts * _feed_forward(model, model.expert_width)
        + model.width * (vocab.target or vocab.source)
    )
    return 3 * 2 * products * config.data.batch_rows * length


def _feed_forward(model: ModelConfig, hidden: int) -> int:
    return (3 if model.is_gated else 2) * model.width * hidden


def _expert_places(model: ModelConfig) -> int:
    return model.encoder_layers // model.moe_every + model.decoder_layers // model.moe_every
