import os
import random
import resource
import shutil
import signal
import time

import pytest

from tests.cluster.running import await_steps, finish, saved_arrays, train
from tests.commands import metrics
from tests.small import assert_trees_close

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("GSHARD_MOE_TEST_KILLS", "2"))
STEPS = 40 * (KILLS + 1)


@pytest.fixture(scope="module")
def unbroken(launch, tmp_path_factory):
    finish(launch(*train(folder := tmp_path_factory.mktemp("unbroken"), STEPS)))
    return folder


def losses(folder):
    return [(line["step"], line["loss"]) for line in metrics(folder)]


def test_a_killed_and_interrupted_run_ends_bit_identical(launch, unbroken, tmp_path, refusal):
    rng = random.Random(0)
    for kill in range(KILLS):
        [process] = launch(*train(tmp_path, STEPS))
        await_steps(process, rng.randrange(1, 20))
        while kill % 2 == 0 and not any(tmp_path.glob("checkpoints/*tmp*")):  # during a save
            assert process.poll() is None
            time.sleep(0.002)
        time.sleep(rng.random() / 20)
        process.kill()
        assert process.wait() == -signal.SIGKILL

    [process] = launch(*train(tmp_path, STEPS))
    await_steps(process, 1)
    process.send_signal(signal.SIGSTOP)
    assert "Another process" in refusal(*train(tmp_path, STEPS))
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGCONT)
    [(_, log)] = finish([process], 130)
    assert f"Saved step {metrics(tmp_path)[-1]['step']} and stopped" in log

    finish(launch(*train(tmp_path, STEPS)))
    assert losses(tmp_path) == losses(unbroken)
    assert_trees_close(saved_arrays(tmp_path, STEPS), saved_arrays(unbroken, STEPS), 0)
    assert all(path.name.isdecimal() for path in (tmp_path / "checkpoints").iterdir())


def test_a_full_disk_is_explained_and_the_run_resumes(launch, unbroken, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # or the limit would cut a .pyc short
    run = shutil.copytree(unbroken, tmp_path / "run")
    (run / "metrics.jsonl").write_text("")
    [process] = launch(*train(run, STEPS + 50))
    await_steps(process, 1)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
    [(_, log)] = finish([process], 1)
    assert "The disk is full" in log and "Traceback" not in log
    [(_, log)] = finish(launch(*train(run, STEPS + 50)))
    assert "Resuming" in log and "damaged" not in log


def test_a_diverged_run_stops_and_keeps_its_checkpoints(launch, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    huge = "--set=train.optimizer.learning_rate=1e37"
    [(_, log)] = finish(launch(*train(run, STEPS + 50), huge), 1)
    assert "Training diverged" in log and "Traceback" not in log
    assert metrics(run)[-1]["skipped_steps"] > 5
    assert sorted(os.listdir(run / "checkpoints")) == sorted(os.listdir(unbroken / "checkpoints"))
