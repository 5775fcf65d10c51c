"""Digests that are stored in run folders. They must outlive new keys of the config."""

import pytest

from gshard_moe.config import DecodeConfig, Direction, load_config
from gshard_moe.evaluation.evaluate import _settings_digest
from gshard_moe.evaluation.held_out import HeldOut

OTHER_VALUES = {
    "beam_size": 2,
    "length_penalty": 1,
    "max_length": 9,
    "precision": "int8",
    "no_repeat_ngram": 3,
    "repetition_penalty": 1.2,
    "temperature": 0,
    "top_k": 5,
    "top_p": 0.5,
    "seed": 1,
    "split_sentences": False,
    "keep_symbols": False,
    "verbatim": True,
}


def digests(*overrides):
    config = load_config("tiny", overrides)
    held_out = HeldOut([], config.eval)
    held_out.lines[Direction("de", "en")] = [("Hund", "dog")]
    return held_out.measure(config)["digest"], _settings_digest(config, "test")


def test_that_of_dev_scores_stays_as_it_is_stored():
    assert digests()[0] == "1da3df65b15e5d0c9ca43b18888296da5ed4a6fdb7db3cba4e735fc3e4033ab4"
    assert digests("decode.batch_size=8") == digests()


@pytest.mark.parametrize(("key", "value"), OTHER_VALUES.items())
def test_a_setting_counts_unless_it_has_its_default(key, value):
    assert set(digests(f"decode.{key}={value}")).isdisjoint(digests())
    default = getattr(DecodeConfig(), key)
    assert digests(f"decode.{key}={'null' if default is None else default}") == digests()
