"""Llama, which covers Mistral, SmolLM and Tower; with experts, Mixtral."""

from collections.abc import Iterator

from gshard_moe.config import ModelConfig
from gshard_moe.convert.families import llama_style
from gshard_moe.convert.families.family import Family, Names, Settings, Tree, expert_misfits
from gshard_moe.convert.families.llama_style import NAMES
from gshard_moe.errors import UserError

_MIXTRAL = "mixtral"
_MOE_NAMES = {
    "feed_forward.wg": "block_sparse_moe.gate.weight",
    "expert.wi": "block_sparse_moe.experts.{expert}.w1.weight",
    "expert.wo": "block_sparse_moe.experts.{expert}.w2.weight",
    "expert.wv": "block_sparse_moe.experts.{expert}.w3.weight",
}


def _names(model_type: str, model: ModelConfig) -> Names:
    return NAMES._replace(in_layer={**NAMES.in_layer, **_MOE_NAMES})


def _read(settings: Settings) -> Tree:
    if settings["model_type"] != _MIXTRAL:
        return llama_style.read(settings)
    if (top_k := settings["num_experts_per_tok"]) == 1:
        raise UserError("config.json has num_experts_per_tok=1, and Mixtral needs at least 2 here.")
    experts = {"num_experts": settings["num_local_experts"], "moe_every": 1}
    return llama_style.read(settings, rope_base=1e6) | experts | {"routing": {"top_k": top_k}}


def _write(model: ModelConfig) -> Tree:
    settings = llama_style.write(model)
    if model.num_experts == 1:
        return {"model_type": "llama", "architectures": ["LlamaForCausalLM"]} | settings
    return settings | {
        "model_type": _MIXTRAL,
        "architectures": ["MixtralForCausalLM"],
        "intermediate_size": model.expert_width,
        "num_local_experts": model.num_experts,
        "num_experts_per_tok": model.routing.top_k,
    }


def _misfits(model: ModelConfig) -> Iterator[str]:
    yield from llama_style.misfits(model)
    if model.num_experts == 1:
        return
    yield from expert_misfits(model, "Mixtral", top_k=max(model.routing.top_k, 2))
    if model.moe_every > 1:
        yield "Mixtral needs model.moe_every=1; with model.qk_norm, any fits Qwen3-MoE"


LLAMA = Family(("llama", "mistral", _MIXTRAL), _names, _read, _write, _misfits)
