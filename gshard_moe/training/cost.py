"""Counting the useful work in a step."""

from gshard_moe.config import Config, ModelConfig
from gshard_moe.models import VocabSizes
from gshard_moe.routing.gating import CHOICES


def moe_layers(model: ModelConfig) -> int:
    return _expert_places(model) if model.num_experts > 1 else 0


def idle_parameters(model: ModelConfig) -> int:
    """Those of the experts that one token does not visit."""
    expert = 2 * model.width * (model.expert_hidden or model.hidden)
    return moe_layers(model) * (model.num_experts - CHOICES) * expert


def step_flops(config: Config, vocab: VocabSizes) -> int:
    """Three times the forward matrix products on full rows, without routers and dispatch."""
    model, length = config.model, config.data.row_length
    attention = model.attention_width * (4 * model.width + 2 * length)
    dense_layers = model.encoder_layers + model.decoder_layers - _expert_places(model)
    visited = min(model.num_experts, CHOICES) * (model.expert_hidden or model.hidden)
    products = (
        (model.encoder_layers + 2 * model.decoder_layers) * attention
        + 2 * model.width * (dense_layers * model.hidden + _expert_places(model) * visited)
        + model.width * (vocab.target or vocab.source)
    )
    return 3 * 2 * products * config.data.batch_rows * length


def _expert_places(model: ModelConfig) -> int:
    return model.encoder_layers // model.moe_every + model.decoder_layers // model.moe_every
