"""The settings that a score depends on, as they enter its digests."""

import hashlib
import json
from typing import Any

from gshard_moe.config import Config, DecodeConfig, ModelConfig
from gshard_moe.config.section import Section

# Any other key counts only where it differs from its default. So a new key changes no digest, and
# stored scores stay comparable.
_ALWAYS_COUNTED = ("beam_size", "length_penalty", "max_length")
# These keys have had other defaults, under which stored scores left them out.
_UNCOUNTED = {"split_sentences": False, "keep_symbols": False, "verbatim": True}
# Of the model, it is the keys that came later that count only then.
_LATER_KEYS = ("experts_in", "attention_dropout", "by", "encoder_by", "decoder_by")


def decode_settings(decode: DecodeConfig) -> dict[str, Any]:
    """Without the batch size, which changes no result."""
    always = decode.model_dump(include=set(_ALWAYS_COUNTED))
    uncounted = DecodeConfig().model_dump() | _UNCOUNTED
    changed = {key: value for key, value in decode if value != uncounted[key]}
    return always | {key: value for key, value in changed.items() if key != "batch_size"}


def settings_digest(config: Config, split: str) -> str:
    """Tells apart the results of one checkpoint on one split."""
    data = config.data
    sources = [data.directions, data.row_length, getattr(data, split)]
    decode = decode_settings(config.decode) | {"batch_size": 1}  # as stored digests have it
    return json_digest([*sources, decode, config.eval, _model_settings(config.model)])


def _model_settings(model: ModelConfig) -> dict[str, Any]:
    def counted(section: Section) -> dict[str, Any]:
        changed = section.model_dump(exclude_defaults=True)
        return {key: value for key, value in section if key in changed or key not in _LATER_KEYS}

    return counted(model) | {"routing": counted(model.routing)}


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=dict).encode()).hexdigest()
