"""One sweep with `--vary`, `--seeds` and `--equal=time` together."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import sentencepiece.sentencepiece_model_pb2 as model_pb2

from gshard_moe.runs.record import Record
from tests.commands import settings
from tests.stored import call, contents, in_process

pytestmark = pytest.mark.slow

SMALL = ["model.encoder_layers=1", "model.decoder_layers=1", "decode.max_length=12"]
SMALL += ["train.eval_every=50", "train.eval_sentences=8", "data.vocab.algorithm=unigram"]
FLAGS = ["--config=tiny", "--steps=100", "--num_experts=1", *settings(*SMALL)]
FLAGS += ["--vary=model.hidden=16,2048", "--seeds=2", "--equal=time"]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ablation")
    return folder, json.loads(in_process("sweep", f"--workdir={folder}", *FLAGS, "--json").stdout)


def test_steps_follow_the_measured_times(swept):
    folder, summary = swept
    timing = json.loads((folder / "timing.json").read_text())["hidden=2048"]
    share = timing["baseline_step_seconds"] / timing["step_seconds"]
    assert [run["step"] for run in summary["runs"]] == [100, round(100 * share)]
    train = Record.open(folder / "hidden=2048-seed1").config.train
    assert (train.steps, train.optimizer.warmup_steps) == (round(100 * share), round(60 * share))
    assert all(run["train_seconds"] > 0 for run in summary["runs"])
    assert not (folder / ".trial").exists()


def test_figures_are_means_over_seeds_that_share_a_vocabulary(swept):
    folder, summary = swept
    narrow, wide = (np.array([s["mean_bleu"] for s in run["seeds"]]) for run in summary["runs"])
    assert narrow[0] != narrow[1] and summary["runs"][0]["mean_bleu"] == pytest.approx(
        narrow.mean()
    )
    found = summary["runs"][1]
    assert found["gain"] == pytest.approx(np.mean(wide - narrow))
    assert np.ptp(found["interval"]) > 10 * np.ptp(wide - narrow)  # as two seeds say little
    [model] = {path.read_bytes() for path in folder.glob("*/sentencepiece.model")}
    trainer = model_pb2.ModelProto.FromString(model).trainer_spec
    assert trainer.model_type == trainer.UNIGRAM


def test_it_resumes_without_timing_again_and_prints_each_direction(swept, tmp_path, capsys):
    folder = Path(shutil.copytree(swept[0], tmp_path / "moved"))
    before = contents(folder / "hidden=2048")
    call("sweep", f"--workdir={folder}", *FLAGS)
    printed = capsys.readouterr()
    assert "Timing" not in printed.err and contents(folder / "hidden=2048") == before
    assert f"{swept[1]['runs'][1]['directions']['fr-en']['gain']:+.2f}" in printed.out
    assert "luck of a seed" in printed.out and (folder / "report.html").exists()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--equal=hours", "flops or time"),
        ("--num_experts=4,8", "one count"),
        ("--vary=data.directions=de-en,fr-en", "scored on different text"),
        ("--set=model.dropout=0.3", "other values of model.dropout"),
    ],
)
def test_mistakes_are_found_before_any_timing(swept, refusal, flag, words):
    before = contents(swept[0])
    assert words in refusal("sweep", f"--workdir={swept[0]}", *FLAGS, flag)
    assert contents(swept[0]) == before
