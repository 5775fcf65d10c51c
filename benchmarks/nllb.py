"""Transformers' NLLB-MoE, on our shapes."""

import os
import types
from collections.abc import Callable

import torch
from transformers import NllbMoeConfig, NllbMoeForConditionalGeneration
from transformers.models.nllb_moe.modeling_nllb_moe import NllbMoeExperts

from gshard_moe.config import Config
from gshard_moe.routing import expert_capacity
from shapes import random_rows

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_flush_denormal(True)  # as XLA does
torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")  # likewise


def finish() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def nllb(config: Config, repaired: bool) -> NllbMoeForConditionalGeneration:
    """In Transformers 5.27 the layer reads its one-hot mask as expert numbers, and so sends each
    token E times through experts 0 and 1. `repaired` sends it once through each of its own two.
    """
    model = config.model
    torch.manual_seed(0)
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
    peer = NllbMoeForConditionalGeneration(
        NllbMoeConfig(
            vocab_size=config.data.vocab.size,
            d_model=model.width,
            num_experts=model.num_experts,
            expert_capacity=expert_capacity(1.0, model.routing.group_size, model.num_experts),
            dropout=model.dropout,
            attention_dropout=0.0,
            moe_token_dropout=0.0,
            second_expert_policy=model.routing.second_expert,
            normalize_router_prob_before_dropping=True,
            **stacks,
        )
    )
    for module in peer.modules():
        if repaired and isinstance(module, NllbMoeExperts):
            module.forward = types.MethodType(_serve_chosen, module)
    return peer.to(DEVICE)


def _serve_chosen(
    experts: NllbMoeExperts, x_NM: torch.Tensor, _: torch.Tensor, weight_NE: torch.Tensor
) -> torch.Tensor:
    expert_P, token_P = weight_NE.T.nonzero(as_tuple=True)
    parts = x_NM[token_P].split(expert_P.bincount(minlength=len(experts)).tolist())
    chosen = zip(experts.values(), parts, strict=False)
    y_PM = torch.cat([expert(part) for expert, part in chosen if len(part)])
    return torch.zeros_like(x_NM).index_add(0, token_P, y_PM * weight_NE[token_P, expert_P, None])


def peer_step(config: Config, repaired: bool) -> Callable[[], None]:
    """It is spared label smoothing, the router's losses and padding masks."""
    model, settings = nllb(config, repaired).train(), config.train.optimizer
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, fused=True)
    source, target = torch.tensor(random_rows(config), device=DEVICE).transpose(0, 1).contiguous()

    def step() -> None:
        model(input_ids=source, labels=target, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        finish()

    return step
