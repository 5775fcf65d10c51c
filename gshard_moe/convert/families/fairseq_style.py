"""What M2M and Marian share in Transformers, where both follow fairseq's names."""

from collections.abc import Iterator

from gshard_moe.config import ModelConfig
from gshard_moe.convert.families.family import Names, Settings, Tree, block_misfits, their_choice
from gshard_moe.errors import UserError

LONGEST = 1024  # positions that an export has room for

_KEYS = {
    "width": ("d_model",),
    "hidden": ("encoder_ffn_dim", "decoder_ffn_dim"),
    "heads": ("encoder_attention_heads", "decoder_attention_heads"),
    "encoder_layers": ("encoder_layers",),
    "decoder_layers": ("decoder_layers",),
    "scale_embeddings": ("scale_embedding",),
    "dropout": ("dropout",),
}
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "swish": "swish", "silu": "swish"}


def linear(ours: str, letter: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.w{letter}": f"{theirs}.weight", f"{ours}.b{letter}": f"{theirs}.bias"}


def norm(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.scale": f"{theirs}.weight", f"{ours}.shift": f"{theirs}.bias"}


def attention(ours: str, theirs: str) -> dict[str, str]:
    names = norm(f"{ours}_norm", f"{theirs}_layer_norm")
    for letter, projection in zip("qkvo", ("q", "k", "v", "out"), strict=True):
        names |= linear(ours, letter, f"{theirs}.{projection}_proj")
    return names


NAMES = Names(
    whole={
        "source_embedding.table": "model.encoder.embed_tokens.weight",
        "embedding.table": "model.decoder.embed_tokens.weight",
        "embedding.output": "lm_head.weight",
        "embedding.bias": "final_logits_bias",
        **norm("norm", "model.{stack}.layer_norm"),
    },
    layer="model.{stack}.layers.{layer}.",
    in_layer={
        **attention("attention", "self_attn"),
        **attention("cross", "encoder_attn"),
        **norm("feed_forward_norm", "final_layer_norm"),
        **linear("feed_forward", "i", "fc1"),
        **linear("feed_forward", "o", "fc2"),
    },
    shared="model.shared.weight",
    ignored=r"model\.(en|de)coder\.embed_positions\.\w+",
)


def read(settings: Settings) -> Tree:
    model = {"activation": settings.choice("activation_function", "relu", _ACTIVATIONS)}
    for ours, keys in _KEYS.items():
        if settings[keys[0]] != settings[keys[-1]]:
            raise UserError(f"In config.json, {' and '.join(keys)} differ, which is unsupported.")
        model[ours] = settings[keys[0]]
    return model | {"num_experts": 1}


def write(model: ModelConfig) -> Tree:
    return {
        **{theirs: getattr(model, ours) for ours, keys in _KEYS.items() for theirs in keys},
        "activation_function": their_choice(model.activation, _ACTIVATIONS),
        "tie_word_embeddings": model.tie_output,
        "max_position_embeddings": LONGEST,
        **dict.fromkeys(("attention_dropout", "encoder_layerdrop", "decoder_layerdrop"), 0.0),
    }


def misfits(model: ModelConfig) -> Iterator[str]:
    yield from block_misfits(model)
    name = model.architecture
    if model.is_gated:
        yield f"{name} needs model.activation=relu, gelu or swish, not {model.activation}"
    if model.attention.width != model.width:
        yield f"{name} needs model.head_size=null, not {model.head_size}"
