"""Transformers' NLLB-MoE on our shapes, with its expert loop repaired and at its fastest."""

import torch
from transformers import AttentionInterface, NllbMoeConfig, NllbMoeForConditionalGeneration
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.nllb_moe import modeling_nllb_moe as original

from gshard_moe.config import Config
from gshard_moe.routing import expert_capacity
from shapes import EMBEDDING_SIZE

# Transformers builds no masks for a name that it does not know, so the fastest kernel applies.
UNMASKED_SDPA = "unmasked_sdpa"
AttentionInterface.register(UNMASKED_SDPA, sdpa_attention_forward)


class RepairedExperts(original.NllbMoeExperts):
    """The original reads its one-hot mask as expert numbers, and so sends each token E times
    through experts 0 and 1. This sends it once through each of its own two.
    """

    @torch.compiler.disable  # the experts' loads change at every step, and would recompile it
    def forward(self, x_NM: torch.Tensor, _: torch.Tensor, weight_NE: torch.Tensor) -> torch.Tensor:
        if torch.is_autocast_enabled(x_NM.device.type):  # before the gather, which then moves less
            x_NM = x_NM.to(torch.get_autocast_dtype(x_NM.device.type))
        expert_P, token_P = weight_NE.T.nonzero(as_tuple=True)
        loads = expert_P.bincount(minlength=self.num_experts).tolist()
        parts = x_NM.index_select(0, token_P).split(loads)
        y_PM = torch.cat([self[f"expert_{i}"](part) for i, part in enumerate(parts) if len(part)])
        weight_P1 = weight_NE[token_P, expert_P, None].to(y_PM.dtype)
        return torch.zeros_like(x_NM).index_add_(0, token_P, y_PM * weight_P1)


class FeedForward(original.NllbMoeDenseActDense):
    """The original casts its hidden layer to float32, only for autocast to cast it back."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc2(self.act(self.fc1(x)))


class Router(original.NllbMoeTop2Router):
    def _cast_classifier(self) -> None:
        """It is float32 already, and casting a module splits a compiled graph."""


_REPLACEMENTS = {new.__base__: new for new in (RepairedExperts, FeedForward, Router)}


def nllb(config: Config) -> NllbMoeForConditionalGeneration:
    """For rows without padding."""
    peer = NllbMoeForConditionalGeneration(nllb_config(config))
    # The model does not declare SDPA, but it works once the causal layers are marked.
    for stack in peer, peer.model.encoder, peer.model.decoder:
        stack.config._attn_implementation = UNMASKED_SDPA
    for layer in peer.model.decoder.layers:
        layer.self_attn.is_causal = True
    for stack in peer.model.encoder, peer.model.decoder:
        stack.embed_tokens.embed_scale = EMBEDDING_SIZE / peer.config.init_std
    _replace_parts(peer)
    return peer


def nllb_layer(config: Config) -> torch.nn.Module:
    layer = original.NllbMoeSparseMLP(nllb_config(config), config.model.hidden)
    _replace_parts(layer)
    return layer


def nllb_config(config: Config) -> NllbMoeConfig:
    model = config.model
    tokens = config.data.batch_rows * config.data.row_length  # it routes a batch as one group
    stacks = {
        f"{stack}_{key}": value
        for stack, layers in (("encoder", model.encoder_layers), ("decoder", model.decoder_layers))
        for key, value in {
            "layers": layers,
            "ffn_dim": model.hidden,
            "attention_heads": model.heads,
            "sparse_step": model.moe_every,
            "layerdrop": 0.0,
        }.items()
    }
    return NllbMoeConfig(
        vocab_size=config.data.vocab.size,
        d_model=model.width,
        num_experts=model.num_experts,
        expert_capacity=expert_capacity(1.0, tokens, model.num_experts),
        dropout=model.dropout,
        attention_dropout=0.0,
        moe_token_dropout=0.0,
        second_expert_policy=model.routing.second_expert,
        normalize_router_prob_before_dropping=True,
        router_ignore_padding_tokens=True,
        **stacks,
    )


def _replace_parts(peer: torch.nn.Module) -> None:
    for module in peer.modules():
        module.__class__ = _REPLACEMENTS.get(type(module), type(module))
