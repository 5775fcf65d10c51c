"""The program in an export's README searches as we do."""

import json
import shutil

import pytest
import safetensors.numpy

import gshard_moe
from gshard_moe import Translator
from tests.convert.public_models import ENGLISH, GERMAN, readme_program

LINES = [*ENGLISH[:3], *GERMAN]
END, PAD = 0, 2


def exported(run, folder, format, **decode):
    overrides = ["decode.verbatim=true", *(f"decode.{k}={value}" for k, value in decode.items())]
    gshard_moe.export(run, folder, format=format, overrides=overrides)
    return [readme_program(folder)["translate"](line).split() for line in LINES]


def ours(run, **decode):
    lines = Translator.load(run).translate(
        LINES, "de", "en", split_sentences=False, verbatim=True, **decode
    )
    return [line.split() for line in lines]


def biased(public, tmp_path, token, amount):
    folder = shutil.copytree(public("marian_two_tables")[0], tmp_path / "theirs")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["final_logits_bias"][0, token] += amount
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    gshard_moe.import_model(folder, tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize(
    "decode", [{"no_repeat_ngram": 2}, {"repetition_penalty": 1.5, "max_length": 9}]
)
@pytest.mark.slow
def test_the_limit_and_the_repetition_settings(public, decode, tmp_path):
    # No real model writes its start token, which Transformers counts among the repeats.
    run = biased(public, tmp_path, PAD, -100)
    expected = ours(run, beam_size=1, **decode)
    assert all(expected)
    for format in "transformers", "ctranslate2":
        assert exported(run, tmp_path / format, format, beam_size=1, **decode) == expected


@pytest.mark.slow
def test_ctranslate2_has_our_length_penalty(public, tmp_path):
    run = biased(public, tmp_path, END, 3)  # so that hypotheses end, at several lengths
    assert exported(run, tmp_path / "out", "ctranslate2") == ours(run)


def test_transformers_gets_the_nearest_length_penalty(public, tmp_path):
    gshard_moe.export(public("nllb")[1], tmp_path / "out", format="transformers")
    settings = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert settings["num_beams"] == 4
    theirs = (25 / 15) ** settings["length_penalty"]
    assert theirs == pytest.approx(((5 + 25) / (5 + 15)) ** 0.8, rel=0.01)
    readme = (tmp_path / "out/README.md").read_text("utf-8")
    assert "NFC" in readme and "one sentence a line" in readme and "Moses" in readme
