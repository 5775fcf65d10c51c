"""Real runs with budgets of time and epochs, and the extension of `wsd`."""

import itertools
import shutil
import types

import numpy as np
import pytest

import gshard_moe
from gshard_moe import Trainer, UserError
from gshard_moe.runs.record import Record, seconds_between
from gshard_moe.training import meter, trainer
from tests.commands import metrics
from tests.stored import contents, weights
from tests.training.small_runs import history, losses, small

WSD = "train.optimizer={schedule: wsd, warmup_steps: 2}", "train.keep_checkpoints=1"


@pytest.fixture
def clock(monkeypatch):
    """A step takes `step_seconds`, and all other work an hour."""
    clock = types.SimpleNamespace(now=0.0, step_seconds=itertools.repeat(1.0))
    monkeypatch.setattr(meter, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(owner, name, seconds):
        work = getattr(owner, name)

        def slowly(*arguments):
            clock.now += seconds()
            return work(*arguments)

        monkeypatch.setattr(owner, name, slowly)

    taking(meter.Meter, "add", lambda: next(clock.step_seconds))
    taking(trainer.TrainStep, "compile", lambda: 3600)
    taking(trainer.Checkpointing, "save", lambda: 3600)
    taking(trainer.Validation, "__call__", lambda: 3600)
    return clock


def assert_same_run(a, b):
    assert losses(a).items() >= losses(b).items() and max(losses(a)) == max(losses(b))
    np.testing.assert_equal(weights(a), weights(b))


@pytest.mark.parametrize("schedule", ["linear", "wsd"])
def test_time_counts_only_steps_across_a_resume_and_repeats_exactly(tmp_path, clock, schedule):
    run = tmp_path / "timed"
    config = small("train.time=1m", f"train.optimizer={{schedule: {schedule}, warmup_steps: 2}}")
    assert gshard_moe.train(config, run, lambda step, _: step == 10) == 10
    assert not Record.open(run).has_finished()
    clock.step_seconds = itertools.repeat(2.0)
    assert gshard_moe.train(None, run) == 35
    assert sum(seconds_between(metrics(run))) == 60 and Record.open(run).has_finished()
    rates = [line["learning_rate"] for line in metrics(run)]
    assert rates[-1] < 0.15 * max(rates) and "dev_loss" in metrics(run)[-1]
    assert [start["changed"] for start in history(run)] == [{}, {}]

    before = contents(run)
    assert gshard_moe.train(config, run) == 35 and contents(run) == before
    again = gshard_moe.load_config(run / "config.yaml", ["train.time=null"])
    gshard_moe.train(again, tmp_path / "again")
    assert_same_run(run, tmp_path / "again")


def test_time_counts_steps_that_another_budget_took_and_never_logged(tmp_path, clock):
    with Trainer(small(), tmp_path) as own:
        for _ in range(5):
            own.start_step()
        own.save()
    assert gshard_moe.train(small("train.time=9s"), tmp_path) == 9


def test_epochs_are_passes_also_if_the_batch_changes(tmp_path):
    gshard_moe.train(small("train.epochs=0.3"), tmp_path, lambda step, _: step == 4)
    last = gshard_moe.train(small("train.epochs=0.3", "data.batch_rows=16"), tmp_path)
    at_4, *_, end = (line["epochs"] for line in metrics(tmp_path)[1:])
    assert 0.3 <= end < 0.3 + at_4 / 2 and Record.open(tmp_path).has_finished()
    assert gshard_moe.train(None, tmp_path) == last == Record.open(tmp_path).config.train.steps


@pytest.mark.parametrize(
    ("short", "long"),
    [("steps=20", "steps=22"), ("time=20s", "time=40s"), ("epochs=0.1", "epochs=0.2")],
)
def test_an_extended_run_ends_as_if_it_had_been_that_long(tmp_path, clock, short, long):
    extended, straight = tmp_path / "extended", tmp_path / "straight"
    first_end = gshard_moe.train(small(*WSD, f"train.{short}"), extended)
    finished = contents(extended / f"checkpoints/{first_end}")
    gshard_moe.train(Record.open(extended).config_with([f"train.{long}"]), extended)
    gshard_moe.train(small(*WSD, f"train.{long}"), straight)
    assert_same_run(extended, straight)
    kept = contents(extended / f"checkpoints/decayed-{first_end}-1")
    assert sorted(kept.values()) == sorted(finished.values())


def test_a_decay_resumes_where_it_stopped_and_opening_a_run_changes_nothing(tmp_path):
    config = small(*WSD, "train.steps=20")
    assert gshard_moe.train(config, tmp_path, lambda step, _: step == 18) == 18
    before = contents(tmp_path)
    for steps, expected in (20, 18), (30, 16):
        with Trainer(small(*WSD, f"train.steps={steps}"), tmp_path) as opened:
            assert opened.step == expected
    assert contents(tmp_path) == before

    for path in (tmp_path / "checkpoints").iterdir():
        if int(path.name) <= 16:
            shutil.rmtree(path)
    with pytest.raises(UserError, match="before the decay"):
        gshard_moe.train(small(*WSD, "train.steps=30"), tmp_path)


def test_text_that_would_be_learnt_by_heart_gets_a_warning(tmp_path, clock, caplog):
    def warnings(budget):
        return [x for x in gshard_moe.check(small(budget))["warnings"] if "by heart" in x]

    assert "(12,549 epochs)" in warnings("train.epochs=12549")[0]
    assert not warnings("train.epochs=10") and not warnings("train.time=100h")
    gshard_moe.train(small("train.steps=1000000"), tmp_path / "a", lambda *_: True)
    assert caplog.text.count("by heart") == 1
    gshard_moe.train(small("train.time=500h"), tmp_path / "b", lambda step, _: step == 40)
    assert caplog.text.count("by heart") == 2
