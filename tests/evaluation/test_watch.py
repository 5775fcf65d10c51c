import contextlib
import json
import shutil
import signal
import subprocess
import sys
import types

import pytest

import gshard_moe
from gshard_moe.errors import RunError
from gshard_moe.evaluation import watch
from gshard_moe.runs.claiming import exclusive
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import Record
from tests.commands import argv, settings
from tests.released.observe import FIRST
from tests.stored import call, contents, in_process

SMALL = ["model.encoder_layers=1", "model.decoder_layers=1", "model.num_experts=1"]
SMALL += ["decode.max_length=4", "data.directions=de-en"]
BRIEF = [*SMALL, "train.steps=30", "train.eval_every=0", "train.checkpoint_every=10"]
KILLED_AFTER_A_SAVE = """
import os, signal, sys, gshard_moe
with gshard_moe.Trainer(gshard_moe.load_config("tiny", sys.argv[2:]), sys.argv[1]) as trainer:
    for _ in range(10):
        trainer.train_step()
    trainer.save()
    trainer.wait()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def while_waiting(monkeypatch):
    """A list of things to do, one in each of the watcher's pauses. It may pause no more often."""
    actions = []
    monkeypatch.setattr(watch, "time", types.SimpleNamespace(sleep=lambda _: actions.pop(0)()))
    yield actions
    assert not actions


def steps(checkpoints):
    return [summary["step"] for summaries in checkpoints for summary in summaries]


@contextlib.contextmanager
def watcher(folder):
    flags = "eval", f"--workdir={folder}", "--watch", "--json"
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(argv(*flags), text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(words, process):
    assert any(words in line for line in process.stderr)


@pytest.mark.slow
def test_it_starts_first_and_outlives_a_kill_of_either_side(tmp_path):
    folder = tmp_path / "run"
    with watcher(folder) as first:
        wait_for("Waiting for a run", first)
        assert not folder.exists()
        trainer = [sys.executable, "-c", KILLED_AFTER_A_SAVE, folder, *BRIEF]
        assert subprocess.run(trainer, timeout=600).returncode == -signal.SIGKILL
        before = json.loads(first.stdout.readline())
    with watcher(folder) as second:
        wait_for("Waiting for the next checkpoint", second)
        in_process("train", "--config=tiny", f"--workdir={folder}", *settings(*BRIEF))
        found = list(map(json.loads, second.stdout))
        log = second.stderr.read()
        assert second.wait() == 0, log
    assert [summary["step"] for summary in found] == [10, 20, 30] and found[0] == before
    assert log.count("Translating") == 2 and "Training has finished" in log


def test_removed_and_damaged_checkpoints_cost_only_themselves(run_copy, monkeypatch, caplog):
    stored = run_copy / "checkpoints"
    expected = gshard_moe.evaluate(run_copy)["mean_chrf"]
    shutil.rmtree(run_copy / "eval")
    shutil.copytree(stored / "400", stored / "500")
    shutil.rmtree(stored / "500/weights")
    load, failures = TrainedModel.restore, [RunError("Cannot read checkpoint 600 now.")]

    def load_with_mishaps(model, step):
        if step == 400:
            shutil.rmtree(stored / "400")
        if step == 600 and failures:
            raise failures.pop()
        return load(model, step)

    monkeypatch.setattr(TrainedModel, "restore", load_with_mishaps)
    monkeypatch.setattr(watch, "_POLL_SECONDS", 0)
    found = list(watch.watch(run_copy))
    assert steps(found) == [200, 600] and found[-1][0]["mean_chrf"] == expected
    assert "400 was removed" in caplog.text and "500 is left out" in caplog.text


def test_a_step_that_is_trained_again_is_scored_again(run_copy, tmp_path, while_waiting):
    stored = run_copy / "checkpoints"
    (stored / "600").rename(tmp_path / "last")
    (stored / "400").rename(tmp_path / "better")

    def retrain():
        (stored / "200").rename(stored / "diverged-200-1")
        (tmp_path / "better").rename(stored / "200")

    while_waiting += [retrain, lambda: (tmp_path / "last").rename(stored / "600")]
    found = list(watch.watch(run_copy))
    assert steps(found) == [200, 200, 600] and found[0][0]["mean_chrf"] < found[1][0]["mean_chrf"]


def test_it_changes_only_its_own_folder_and_waits_for_the_trainer_to_close(run_copy, while_waiting):
    before = contents(run_copy)
    with contextlib.ExitStack() as trainer:
        trainer.enter_context(exclusive(Record.open(run_copy).path))
        while_waiting.append(trainer.close)
        assert steps(watch.watch(run_copy)) == [200, 400, 600]
    shutil.rmtree(run_copy / "eval")
    assert contents(run_copy) == before


def test_a_language_model_is_followed_too(tmp_path, capsys, monkeypatch):
    for name in "adafactor", "text":
        shutil.copytree(FIRST / name, tmp_path / name)
    flags = "eval", f"--workdir={tmp_path / 'adafactor'}", "--watch"
    call(*flags)
    shown = capsys.readouterr().out
    assert "bits per byte" in shown.splitlines()[0] and len(shown.splitlines()) > 1
    monkeypatch.setattr(TrainedModel, "restore", lambda *_: pytest.fail("scored twice"))
    call(*flags)
    assert capsys.readouterr().out == shown


@pytest.mark.slow
def test_a_run_that_stops_early_has_finished_and_one_that_is_interrupted_has_not(tmp_path):
    never_better = ["train.optimizer.learning_rate=1e-30", "train.eval_every=10"]
    config = gshard_moe.load_config("tiny", [*SMALL, *never_better, "train.patience=2"])
    run, states = tmp_path / "run", []

    def awaited():
        return watch._awaited(Record.open(run), run)

    def interrupt(step, metrics):
        states.append(awaited())
        return step == 20

    assert gshard_moe.train(config, run, [interrupt]) == 20
    assert "No trainer is running" in awaited()
    assert gshard_moe.train(config, run, [interrupt]) == 30
    assert awaited() is None and all(
        "trainer to end" in x or "next checkpoint" in x for x in states
    )


def test_an_export_is_not_waited_for():
    assert Record.open(FIRST / "export").has_finished()
