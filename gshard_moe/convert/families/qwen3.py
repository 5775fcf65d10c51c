"""Qwen3, which is Llama with QK-norm; with experts, Qwen3-MoE."""

from collections.abc import Iterator

from gshard_moe.config import ModelConfig
from gshard_moe.convert.families import llama_style
from gshard_moe.convert.families.family import (
    Family,
    Names,
    Settings,
    Tree,
    expert_misfits,
    experts,
)
from gshard_moe.convert.families.llama_style import NAMES, feed_forward

_MOE = "qwen3_moe"
_OWN_NAMES = {
    "attention.query_norm.scale": "self_attn.q_norm.weight",
    "attention.key_norm.scale": "self_attn.k_norm.weight",
    "feed_forward.wg": "mlp.gate.weight",
    **feed_forward("expert", "mlp.experts.{expert}"),
}


def _names(model_type: str, model: ModelConfig) -> Names:
    return NAMES._replace(in_layer={**NAMES.in_layer, **_OWN_NAMES})


def _read(settings: Settings) -> Tree:
    settings.setdefault("use_sliding_window", False)
    if settings["model_type"] != _MOE:
        settings.setdefault("head_dim", 128)
        return llama_style.read(settings)
    model, top_k = llama_style.read(settings), settings["num_experts_per_tok"]
    step, dense = settings.get("decoder_sparse_step", 1), settings.get("mlp_only_layers") or ()
    sparse = [(i + 1) % step == 0 and i not in dense for i in range(model["decoder_layers"])]
    if top_k == 1:  # where we keep the one weight, it would make that 1
        settings.require("norm_topk_prob", False)
    normalize = "before_drop" if settings.get("norm_topk_prob") else "none"
    count = settings.get("num_local_experts") or settings["num_experts"]
    return {
        **model,
        **experts(count, [], sparse),
        "expert_hidden": settings["moe_intermediate_size"] if any(sparse) else None,
        "routing": {"top_k": top_k, "normalize": normalize},
    }


def _write(model: ModelConfig) -> Tree:
    settings = llama_style.write(model)
    if model.num_experts == 1:
        return {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]} | settings
    return settings | {
        "model_type": _MOE,
        "architectures": ["Qwen3MoeForCausalLM"],
        "moe_intermediate_size": model.expert_width,
        "num_experts": model.num_experts,
        "num_experts_per_tok": model.routing.top_k,
        "norm_topk_prob": model.routing.sums_to_one,
        "decoder_sparse_step": model.moe_every,
        "mlp_only_layers": [],
    }


def _misfits(model: ModelConfig) -> Iterator[str]:
    yield from llama_style.misfits(model)
    if model.num_experts > 1:
        yield from expert_misfits(model, "Qwen3-MoE", top_k=None)


QWEN3 = Family(("qwen3", _MOE), _names, _read, _write, _misfits)
