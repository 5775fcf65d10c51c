"""Digests that are stored in run folders. They must outlive new keys of the config."""

import pytest

from gshard_moe.config import DecodeConfig, Direction, load_config
from gshard_moe.evaluation.held_out import HeldOut, settings_digest

CHANGED = "decode.beam_size=2 decode.max_length=9 decode.batch_size=8 eval.tokenizers.en=char"
AS_THEN = "decode.split_sentences=false", "decode.keep_symbols=false", "decode.verbatim=true"
OTHER_VALUES = {
    "beam_size": 2,
    "length_penalty": 1,
    "max_length": 9,
    "precision": "int8",
    "no_repeat_ngram": 3,
    "repetition_penalty": 1.2,
    "temperature": 0,
    "top_k": 5,
    "seed": 1,
    "split_sentences": False,
    "keep_symbols": False,
    "verbatim": True,
}


def digests(*overrides):
    config = load_config("tiny", overrides)
    held_out = HeldOut([], config.eval)
    held_out.lines[Direction("de", "en")] = [("Hund", "dog")]
    return held_out.measure(config)["digest"], settings_digest(config, "test")


def test_they_are_those_of_commit_a6447da():
    assert digests(*AS_THEN) == (
        "b3845b6bb1f3373d4dde6d60abe264ec53b6aa9cb0855dac3b0043c3474c4b10",
        "f05b3693bd3c8af16e193a9413d74cc272ec475fe0da1e57ecaa42dd251d0d4f",
    )
    assert digests(*AS_THEN, *CHANGED.split()) == (
        "05cb59555c90672c4091eafd231c700876cd6b904d100c2b26ba68d49fdbe130",
        "6c3a63c0426ccfc82af8960c49e3f7fb27cd891554af2e67b274c4eda5751975",
    )


@pytest.mark.parametrize(("key", "value"), OTHER_VALUES.items())
def test_a_setting_counts_unless_it_has_its_default(key, value):
    assert set(digests(f"decode.{key}={value}")).isdisjoint(digests())
    default = getattr(DecodeConfig(), key)
    assert digests(f"decode.{key}={'null' if default is None else default}") == digests()
