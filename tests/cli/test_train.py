import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from gshard_moe.cli import COMMANDS
from tests.commands import argv, command, metrics, settings
from tests.compiling import as_for_users
from tests.stored import in_process

ROOT = Path(__file__).parents[2]


def test_tiny_learns_and_records_its_run(trained):
    lines = metrics(trained)
    assert [line["step"] for line in lines] == list(range(10, 601, 10))
    assert all(
        line.keys() >= {"loss", "grad_norm", "tokens_per_second", "dropped_fraction"}
        for line in lines
    )
    assert lines[-1]["loss"] < lines[0]["loss"] / 3 and lines[-1]["dev_bleu"] > 70
    info = json.loads((trained / "run.json").read_text())
    assert (info["format_version"], info["processes"], info["collectives"]) == (1, 1, {})
    assert info["mesh"] == {"data": 1, "expert": 1, "model": 1}
    assert b"dev_bleu" in next((trained / "tensorboard").iterdir()).read_bytes()
    log = (trained.parent / "trained.log").read_text()
    assert "step 600/600  loss" in log and "ETA" in log and "\x1b" not in log


@pytest.mark.slow
def test_a_run_in_two_parts_equals_an_unbroken_one_and_shows_a_bar(trained, tmp_path):
    flags = ["--config=tiny", f"--workdir={tmp_path}"]
    command("train", *flags, "--steps=20", "--profile", env=as_for_users())
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    screen, terminal = pty.openpty()
    subprocess.run(
        argv("train", *flags, "--steps=40"),
        stderr=terminal,
        check=True,
        env=as_for_users() | {"TERM": "xterm", "COLUMNS": "120"},
    )
    shown = os.read(screen, 100_000).decode(errors="replace")
    assert "train.steps: 20 -> 40" in shown and "━" in shown and "tokens/s" in shown
    assert [line["loss"] for line in metrics(tmp_path)] == [
        line["loss"] for line in metrics(trained)[:4]
    ]


def test_a_finished_run_is_left_alone(run_copy):
    before = {path: path.stat().st_mtime_ns for path in run_copy.rglob("*") if path.is_file()}
    done = subprocess.run(
        [sys.executable, ROOT / "train.py", f"--workdir={run_copy}"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "already at step 600" in done.stderr
    assert {path: path.stat().st_mtime_ns for path in before} == before


@pytest.mark.slow
def test_many_to_many_on_a_mesh_answers_in_the_language_asked_for(tmp_path, refusal):
    for language, words in {"de": "eins zwei", "en": "one two", "fr": "un deux"}.items():
        (tmp_path / f"t.{language}").write_text(words.replace(" ", "\n"))
    overrides = settings(
        "data.train=t.{lang}",
        "data.directions=[xx-xx]",
        "data.vocab.target_size=400",
        "train.optimizer.name=adafactor",
        "train.optimizer.learning_rate=0.05",
        "model.dropout=0",
        "data.batch_rows=8",
    )
    command("train", "--config=tiny", "--steps=150", "--cpu_devices=2", *overrides, cwd=tmp_path)
    workdir = tmp_path / "runs/tiny"
    assert json.loads((workdir / "run.json").read_text())["collectives"]["all-to-all"] == 8
    for language, expected in ("de", "eins\nzwei\n"), ("fr", "un\ndeux\n"):
        done = in_process(
            "translate", f"--workdir={workdir}", f"--target_lang={language}", input="one\ntwo\n"
        )
        assert done.stdout == expected
    assert "Choose from: de, en, fr" in refusal("translate", f"--workdir={workdir}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--set=model.num_expert=2"], ["model.num_expert", "'num_experts'"]),
        (["--set=data.train=missing.{lang}"], ["missing.de"]),
        (
            ["--set=data.train=uneven.{lang}", "--set=data.directions=de-en"],
            ["uneven.de has 2", "uneven.en has 1"],
        ),
        (["--set=data.test=uneven.{lang}"], ["uneven.de has 2", "uneven.en has 1"]),
        (["--mesh=expert=3"], ["needs 3 devices", "8 experts", "--mesh=expert=8 fits"]),
        (["--mesh=expert=8", "--num_experts=12"], ["--mesh=data=2,expert=4 fits"]),
        (["--set=data.directions=qq-en"], ["qq-en", "its languages are af, ar"]),
        (["--stepps=3"], ["Did you mean '--steps'"]),
        (["--workdir=gcs://runs/a"], ["starts with gs://"]),
        (["--steps=many"], ["--steps=many"]),
    ],
)
@pytest.mark.eight_devices
def test_a_mistake_gets_one_message_and_writes_nothing(
    flags, words, tmp_path, monkeypatch, refusal
):
    monkeypatch.chdir(tmp_path)
    Path("uneven.de").write_text("a\nb\n"), Path("uneven.en").write_text("a\n")
    message = refusal("train", "--config=tiny", "--workdir=run", *flags)
    assert message.count("\n") == 1 and all(word in message for word in words), message
    assert not Path("run").exists()


def test_a_workdir_is_never_overwritten(run_copy, tmp_path, refusal):
    message = refusal("train", "--config=tiny", f"--workdir={run_copy}", "--num_experts=16")
    assert "model.num_experts is 8 there, not 16" in message
    (tmp_path / "config.yaml").write_text("mine")
    assert "would overwrite" in refusal("train", "--config=tiny", f"--workdir={tmp_path}")
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_does_not_load_jax(name):
    done = command(name, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert f"gshard-moe {name} --" in done.stdout and "--set" in done.stdout
    assert "absl" in done.stderr and " jax" not in done.stderr
