"""The public model families: each one's config and weight names in Transformers, both ways."""

from gshard_moe.config import ModelConfig
from gshard_moe.convert.families.family import Family
from gshard_moe.convert.families.llama import LLAMA
from gshard_moe.convert.families.m2m import M2M
from gshard_moe.convert.families.marian import MARIAN
from gshard_moe.convert.families.qwen3 import QWEN3
from gshard_moe.convert.families.t5 import T5

# By `model.architecture`.
WITH_ENCODER: dict[str, Family] = {"t5": T5, "m2m": M2M, "marian": MARIAN}
FAMILIES = WITH_ENCODER | {"llama": LLAMA, "qwen3": QWEN3}


def family_of(model: ModelConfig) -> Family | None:
    """The one that might hold a model. Our own block differs from Llama's only in its keys."""
    if model.encoder_layers:
        return WITH_ENCODER.get(model.architecture)
    return QWEN3 if model.switches.qk_norm else LLAMA
