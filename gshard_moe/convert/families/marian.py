"""Marian, in which the OPUS-MT models were trained."""

from collections.abc import Iterator

from gshard_moe.config import ModelConfig
from gshard_moe.convert.families import fairseq_style
from gshard_moe.convert.families.family import Family, Names, Settings, Tree


def _names(model_type: str, model: ModelConfig) -> Names:
    return fairseq_style.NAMES


def _read(settings: Settings) -> Tree:
    for key in "normalize_before", "normalize_embedding", "add_final_layer_norm":
        settings.require(key, False)
    settings.setdefault("activation_function", "gelu")
    return fairseq_style.read(settings)


def _write(model: ModelConfig) -> Tree:
    kind = {"model_type": "marian", "architectures": ["MarianMTModel"]}
    return kind | fairseq_style.write(model)


def _misfits(model: ModelConfig) -> Iterator[str]:
    yield from fairseq_style.misfits(model)
    if model.num_experts > 1:
        yield "its Marian has no experts, so only the dense model fits; t5 and m2m have them"


MARIAN = Family(("marian",), _names, _read, _write, _misfits, stale_output=True)
