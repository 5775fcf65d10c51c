"""What the decoder-only families share in Transformers, where all follow Llama's names."""

from collections.abc import Iterator

from gshard_moe.config import ModelConfig
from gshard_moe.config.model import KEYED_SWITCHES, Architecture
from gshard_moe.convert.families.family import Names, Settings, Tree
from gshard_moe.errors import UserError

LONGEST = 4096  # positions that an export has room for, and that no sliding window may cut short

_TABLE = "model.embed_tokens.weight"
_KEYS = {
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "heads": "num_attention_heads",
    "decoder_layers": "num_hidden_layers",
}
_SCALING_KEYS = {
    "factor": "factor",
    "low_frequency": "low_freq_factor",
    "high_frequency": "high_freq_factor",
    "original_length": "original_max_position_embeddings",
}


def feed_forward(ours: str, theirs: str) -> dict[str, str]:
    matrices = {"wi": "gate_proj", "wv": "up_proj", "wo": "down_proj"}
    return {f"{ours}.{own}": f"{theirs}.{name}.weight" for own, name in matrices.items()}


NAMES = Names(
    whole={
        "source_embedding.table": _TABLE,
        "embedding.table": _TABLE,
        "embedding.output": "lm_head.weight",
        "norm.scale": "model.norm.weight",
    },
    layer="model.layers.{layer}.",
    in_layer={
        "attention_norm.scale": "input_layernorm.weight",
        **{f"attention.w{x}": f"self_attn.{x}_proj.weight" for x in "qkvo"},
        "feed_forward_norm.scale": "post_attention_layernorm.weight",
        **feed_forward("feed_forward", "mlp"),
    },
    shared=_TABLE,
    ignored=r".*\.rotary_emb\.inv_freq",
)


def read(settings: Settings, rope_base: float = 10_000.0) -> Tree:
    """The keys of a dense model. `rope_base` is the model type's default."""
    settings.setdefault("tie_word_embeddings", False)
    for key in "attention_bias", "mlp_bias":
        settings.require(key, False)
    has_window = settings.get("use_sliding_window", True) and settings.get("sliding_window")
    if has_window and settings["sliding_window"] < LONGEST:
        raise UserError(f"config.json has a sliding_window, and none under {LONGEST} is supported.")
    model = {ours: settings[theirs] for ours, theirs in _KEYS.items()}
    return model | {
        "kv_heads": settings.get("num_key_value_heads"),
        "head_size": settings.get("head_dim"),
        "norm_epsilon": settings["rms_norm_eps"],
        "activation": settings.choice("hidden_act", "silu", {"silu": "swiglu"}),
        "encoder_layers": 0,
        "num_experts": 1,
        "scale_embeddings": False,
        "dropout": 0.0,
        **_read_rotary(settings, rope_base),
    }


def _read_rotary(settings: Settings, usual_base: float) -> Tree:
    """Transformers 5 has all of this under `rope_parameters`."""
    own = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope = Settings(settings | own)
    rope.require("partial_rotary_factor", 1)
    rope.setdefault("rope_type", own.get("type", "default"))
    scaling = None
    if rope.choice("rope_type", "default", {"default": "", "llama3": "llama3"}):
        scaling = {ours: rope[theirs] for ours, theirs in _SCALING_KEYS.items()}
    return {"rope_base": rope.get("rope_theta", usual_base), "rope_scaling": scaling}


def write(model: ModelConfig) -> Tree:
    settings = {theirs: getattr(model, ours) for ours, theirs in _KEYS.items()}
    if model.moe_every == 1 and model.num_experts == 1:
        settings["intermediate_size"] = model.expert_width
    longest = LONGEST
    if scaling := model.rope_scaling:
        own = {theirs: getattr(scaling, ours) for ours, theirs in _SCALING_KEYS.items()}
        settings["rope_scaling"] = {"rope_type": "llama3", **own}
        longest = round(scaling.original_length * scaling.factor)
    return settings | {
        "num_key_value_heads": model.attention.kv_heads,
        "head_dim": model.attention.head_size,
        "rms_norm_eps": model.switches.norm_epsilon,
        "rope_theta": model.rope_base,
        "hidden_act": "silu",
        "max_position_embeddings": longest,
        # They do not scale embeddings, so ours go to them scaled, and apart from the output layer.
        "tie_word_embeddings": model.tie_output and not model.scale_embeddings,
    }


def misfits(model: ModelConfig) -> Iterator[str]:
    if model.switches.positions != "rotary":
        yield "without an encoder it needs model.positions=rotary"
    if model.activation != "swiglu":
        yield f"without an encoder it needs model.activation=swiglu, not {model.activation}"
    ours = Architecture()
    keyed = {key: getattr(ours, key) for key in KEYED_SWITCHES}
    if model.switches._replace(**keyed) != ours:
        yield f"without an encoder it has no model with the architecture {model.architecture}"
    has_two_widths = 1 < model.moe_every <= model.decoder_layers
    if model.num_experts == 1 and has_two_widths and model.expert_width != model.hidden:
        yield "all its feed-forward layers have one width, so it needs model.expert_hidden=null"
