"""Our beam search in the terms of other libraries, whose own defaults give other translations."""

from collections.abc import Sequence
from typing import Any

from gshard_moe.config import DecodeConfig

# That an export may override.
KEYS = (
    "decode.beam_size",
    "decode.length_penalty",
    "decode.max_length",
    "decode.no_repeat_ngram",
    "decode.repetition_penalty",
    "decode.verbatim",
)

_USUAL_LENGTH = 20  # tokens of a translation
_LONGEST = 510
_PATIENCE = 2  # times the beam size: the hypotheses that must have ended


def for_transformers(decode: DecodeConfig, end: int, forbidden: Sequence[int]) -> dict[str, Any]:
    """The settings for `generation_config.json`."""
    settings: dict[str, Any] = {
        "suppress_tokens": forbidden or None,
        "num_beams": decode.beam_size,
        "max_length": (decode.max_length or _LONGEST) + 2,  # with the start and the end
        "forced_eos_token_id": end,
    }
    if decode.beam_size > 1:
        # It divides by L ** this, which at the usual length grows as (5 + L) ** ours does.
        share = _USUAL_LENGTH / (5 + _USUAL_LENGTH)
        settings["length_penalty"] = round(decode.length_penalty * share, 4)
    return settings | _against_repeats(decode)


def for_ctranslate2(decode: DecodeConfig) -> dict[str, Any]:
    """The options of `translate_batch`. The caller ranks the hypotheses with our length penalty."""
    patience = _PATIENCE if decode.beam_size > 1 else 1
    return {
        "beam_size": decode.beam_size,
        "patience": patience,
        "num_hypotheses": patience * decode.beam_size,
        "length_penalty": 0,  # with any other, it may stop before its best beam has ended
        "return_scores": True,
        "max_input_length": 0,  # or it would cut a long source without a word
        **_against_repeats(decode),
    }


def limit(decode: DecodeConfig, unlisted: int, more: int) -> str:
    """Python for the most tokens of a translation of `source`, and `more`.

    `unlisted` counts the tokens that the library itself adds to the source.
    """
    if decode.max_length:
        return str(decode.max_length + more)
    return f"2 * len(source) + {2 * unlisted + 16 + more}"


def _against_repeats(decode: DecodeConfig) -> dict[str, Any]:
    return {
        "no_repeat_ngram_size": decode.no_repeat_ngram,
        "repetition_penalty": decode.repetition_penalty,
    }
