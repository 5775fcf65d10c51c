"""T5, Flan-T5, mT5 and MADLAD-400; with experts, Switch Transformers."""

from collections.abc import Iterator

from gshard_moe.config import ModelConfig
from gshard_moe.convert.families.family import (
    Family,
    Names,
    Settings,
    Tree,
    block_misfits,
    expert_misfits,
    experts,
    their_choice,
)

_SWITCH = "switch_transformers"
_POSITIONS = "relative_attention_bias.weight"
_KEYS = {
    "width": "d_model",
    "hidden": "d_ff",
    "heads": "num_heads",
    "head_size": "d_kv",
    "encoder_layers": "num_layers",
    "decoder_layers": "num_decoder_layers",
    "position_buckets": "relative_attention_num_buckets",
    "position_distance": "relative_attention_max_distance",
    "dropout": "dropout_rate",
}
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "silu": "swish",
    "gated-gelu": "geglu",
    "gated-silu": "swiglu",
}


def _names(model_type: str, model: ModelConfig) -> Names:
    dense = "layer.{last}.mlp" if model_type == _SWITCH else "layer.{last}.DenseReluDense"
    return Names(
        whole={
            "source_embedding.table": "encoder.embed_tokens.weight",
            "embedding.table": "decoder.embed_tokens.weight",
            "embedding.output": "lm_head.weight",
            "norm.scale": "{stack}.final_layer_norm.weight",
            "positions.table": f"{{stack}}.block.0.layer.0.SelfAttention.{_POSITIONS}",
        },
        layer="{stack}.block.{layer}.",
        in_layer={
            "attention_norm.scale": "layer.0.layer_norm.weight",
            **{f"attention.w{x}": f"layer.0.SelfAttention.{x}.weight" for x in "qkvo"},
            "cross_norm.scale": "layer.1.layer_norm.weight",
            **{f"cross.w{x}": f"layer.1.EncDecAttention.{x}.weight" for x in "qkvo"},
            "feed_forward_norm.scale": "layer.{last}.layer_norm.weight",
            "feed_forward.wi": f"{dense}.wi_0.weight" if model.is_gated else f"{dense}.wi.weight",
            "feed_forward.wv": f"{dense}.wi_1.weight",
            "feed_forward.wo": f"{dense}.wo.weight",
            "feed_forward.wg": "layer.{last}.mlp.router.classifier.weight",
            "expert.wi": "layer.{last}.mlp.experts.expert_{expert}.wi.weight",
            "expert.wo": "layer.{last}.mlp.experts.expert_{expert}.wo.weight",
        },
        shared="shared.weight",
        ignored=f"decoder.block.0.layer.1.EncDecAttention.{_POSITIONS}",
    )


def _read(settings: Settings) -> Tree:
    settings.require("layer_norm_epsilon", 1e-6)
    settings.setdefault("relative_attention_max_distance", 128)
    settings["num_decoder_layers"] = settings.get("num_decoder_layers") or settings["num_layers"]
    model = {ours: settings[theirs] for ours, theirs in _KEYS.items()}
    is_mt5 = settings["model_type"] == "mt5"
    is_tied = settings.get("tie_word_embeddings", True)
    model["scale_embeddings"] = settings.get("scale_decoder_outputs", is_tied and not is_mt5)
    if settings["model_type"] != _SWITCH:
        usual = "gated-gelu" if is_mt5 else "relu"
        activation = settings.choice("feed_forward_proj", usual, _ACTIVATIONS)
        return model | {"activation": activation, "num_experts": 1}

    def sparse(stack: str) -> list[bool]:
        layers, count = model[f"{stack}_layers"], settings[f"num_sparse_{stack}_layers"]
        step = settings.get(f"{stack}_sparse_step", layers // max(count, 1))
        return [step == 1 or (step > 0 and i % step == 1) for i in range(layers)]

    settings.require("router_bias", False)
    plain = {theirs: ours for theirs, ours in _ACTIVATIONS.items() if "gated" not in theirs}
    model["activation"] = settings.choice("dense_act_fn", "relu", plain)
    model |= experts(settings["num_experts"], sparse("encoder"), sparse("decoder"))
    return model | {"routing": {"top_k": 1}}


def _write(model: ModelConfig) -> Tree:
    model = model.updated(head_size=model.attention.head_size)
    settings = {theirs: getattr(model, ours) for ours, theirs in _KEYS.items()}
    # For T5, Transformers takes a tied output layer to be a scaled one.
    settings["tie_word_embeddings"] = model.tie_output and model.scale_embeddings
    activation = their_choice(model.activation, _ACTIVATIONS)
    if model.num_experts == 1:
        kind = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
        return kind | settings | {"feed_forward_proj": activation}
    return settings | {
        "model_type": _SWITCH,
        "architectures": ["SwitchTransformersForConditionalGeneration"],
        "dense_act_fn": activation,
        "num_experts": model.num_experts,
        "num_sparse_encoder_layers": model.encoder_layers // model.moe_every,
        "num_sparse_decoder_layers": model.decoder_layers // model.moe_every,
        "encoder_sparse_step": model.moe_every,
        "decoder_sparse_step": model.moe_every,
        "expert_capacity": 2**20,  # it would also drop tokens in decoding, where we drop none
    }


def _misfits(model: ModelConfig) -> Iterator[str]:
    yield from block_misfits(model)
    if model.num_experts > 1:
        yield from expert_misfits(model, "Switch", top_k=1)
        if model.is_gated:
            yield f"Switch has no gated activation such as {model.activation}; a dense T5 has"
        if model.moe_every > 2:
            yield f"Switch needs model.moe_every=1 or 2, not {model.moe_every}"


T5 = Family(("t5", "mt5", _SWITCH), _names, _read, _write, _misfits)
