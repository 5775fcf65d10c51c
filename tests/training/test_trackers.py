"""With the real libraries, offline."""

import contextlib
import sqlite3

import pytest

from gshard_moe import UserError, load_config, train
from gshard_moe.runs.record import Record
from gshard_moe.training import trackers
from tests.commands import command, metrics
from tests.compiling import as_for_users

OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}


@pytest.mark.slow
def test_a_resumed_run_continues_its_records(tmp_path):
    folders = {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    options = {"cwd": tmp_path, "env": as_for_users() | OFFLINE | folders}
    flags = "--config=tiny", "--workdir=run", "--set=train.trackers=[mlflow, wandb]"
    for steps in 20, 30:
        assert not command("train", *flags, f"--steps={steps}", **options).stdout

    with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        losses = store.execute("SELECT step, value FROM metrics WHERE key = 'loss' ORDER BY step")
        assert list(losses) == [(x["step"], x["loss"]) for x in metrics(tmp_path / "run")]
        assert list(store.execute("SELECT name, status FROM runs")) == [("run", "FINISHED")]
        names = {name for (name,) in store.execute("SELECT key FROM metrics")}
        assert {"max_load", "max_load.encoder_2"} <= names and "/" not in "".join(names)
        settings = dict(store.execute("SELECT key, value FROM params"))
    assert settings["model.num_experts"] == "8" and "data.train" not in settings

    first, second = sorted(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert first.name == second.name  # which holds the id
    assert repr(metrics(tmp_path / "run")[-1]["loss"]).encode() in second.read_bytes()
    assert not Record.open(tmp_path / "run").derived_config([]).train.trackers


def test_a_missing_library_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install wandb"):
        train(load_config("tiny", ["train.trackers=wandb"]), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_training_outlives_a_tracker_that_fails(tmp_path, monkeypatch, caplog):
    def broken(*arguments):
        raise ConnectionError("gone")

    config = load_config("tiny", ["train={trackers: [wandb], steps: 10, eval_every: 0}"])
    monkeypatch.setitem(trackers._TRACKERS, "wandb", broken)
    with pytest.raises(UserError, match="Cannot start wandb: gone"):
        train(config, tmp_path)
    monkeypatch.setitem(trackers._TRACKERS, "wandb", lambda *_: contextlib.nullcontext(broken))
    assert train(config, tmp_path) == 10
    assert "wandb did not get the metrics of step 10: gone" in caplog.text
    monkeypatch.setitem(trackers._TRACKERS, "wandb", broken)
    assert train(config.with_values({"train.steps": 20}), tmp_path) == 20
    assert "the run resumes without it" in caplog.text
