"""M2M-100 and NLLB-200; with experts, NLLB-MoE."""

from collections.abc import Iterator

from gshard_moe.config import ModelConfig
from gshard_moe.convert.families import fairseq_style
from gshard_moe.convert.families.fairseq_style import NAMES, attention, linear, norm
from gshard_moe.convert.families.family import (
    Family,
    Names,
    Settings,
    Tree,
    expert_misfits,
    experts,
)

_MOE = "nllb-moe"
_MOE_NAMES = {
    **attention("cross", "cross_attention"),
    **norm("feed_forward_norm", "ff_layer_norm"),
    **linear("feed_forward", "i", "ffn.fc1"),
    **linear("feed_forward", "o", "ffn.fc2"),
    "feed_forward.wg": "ffn.router.classifier.weight",
    **linear("expert", "i", "ffn.experts.expert_{expert}.fc1"),
    **linear("expert", "o", "ffn.experts.expert_{expert}.fc2"),
}


def _names(model_type: str, model: ModelConfig) -> Names:
    if model_type != _MOE:
        return NAMES
    # NLLB-MoE scales the experts' output down in decoding, where we scale it up in training.
    kept = 1 - model.routing.output_masking
    return NAMES._replace(in_layer={**NAMES.in_layer, **_MOE_NAMES}, expert_output_scale=kept)


def _read(settings: Settings) -> Tree:
    settings.require("pad_token_id", 1)  # positions count on from it
    model = fairseq_style.read(settings)
    if settings["model_type"] != _MOE:
        return model

    def sparse(stack: str) -> list[bool]:
        step = settings[f"{stack}_sparse_step"]
        return [step > 0 and (i + 1) % step == 0 for i in range(model[f"{stack}_layers"])]

    settings.require("router_bias", False)
    is_early = settings.get("normalize_router_prob_before_dropping")
    routing = {
        "top_k": 2,
        "second_expert": "random" if settings.get("second_expert_policy") == "random" else "all",
        "normalize": "before_drop" if is_early else "after_drop",
        "priority": "weight" if settings.get("batch_prioritized_routing") else "position",
        "output_masking": settings["moe_token_dropout"],
    }
    places = experts(settings["num_experts"], sparse("encoder"), sparse("decoder"))
    return model | places | {"routing": routing}


def _write(model: ModelConfig) -> Tree:
    settings, routing = fairseq_style.write(model), model.routing
    if model.num_experts == 1:
        kind = {"model_type": "m2m_100", "architectures": ["M2M100ForConditionalGeneration"]}
        return kind | settings
    return settings | {
        "model_type": _MOE,
        "architectures": ["NllbMoeForConditionalGeneration"],
        "num_experts": model.num_experts,
        "encoder_sparse_step": model.moe_every,
        "decoder_sparse_step": model.moe_every,
        "second_expert_policy": "all",  # its `random` is random in decoding too
        "normalize_router_prob_before_dropping": routing.normalize == "before_drop",
        "batch_prioritized_routing": routing.priority == "weight",
        "moe_token_dropout": routing.output_masking,
        "moe_eval_capacity_token_fraction": 1.0,
    }


def _misfits(model: ModelConfig) -> Iterator[str]:
    yield from fairseq_style.misfits(model)
    if model.num_experts > 1:
        yield from expert_misfits(model, "NLLB-MoE", top_k=2)


M2M = Family(("m2m_100", _MOE), _names, _read, _write, _misfits)
