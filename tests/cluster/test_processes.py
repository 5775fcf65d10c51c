import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.cluster.running import await_steps, finish, saved_arrays, train
from tests.commands import free_address, metrics
from tests.small import assert_trees_close


@pytest.mark.slow
def test_a_run_that_moves_between_meshes_and_processes_equals_one_process(launch, tmp_path):
    alone, moved = tmp_path / "alone", tmp_path / "moved"
    finish(launch(*train(alone, 16)))
    for steps, count, devices in (4, 2, 4), (8, 4, 1), (12, 2, 1), (16, 1, 1):
        outputs = finish(launch(*train(moved, steps), f"--cpu_devices={devices}", count=count))
        assert ["loss" in log for _, log in outputs] == [True] + [False] * (count - 1)
        info = json.loads((moved / "run.json").read_text())
        assert (info["processes"], info["mesh"]["expert"]) == (count, count * devices)
    for name in "step", "loss", "grad_norm":
        curves = ([line[name] for line in metrics(run)] for run in (moved, alone))
        np.testing.assert_allclose(*curves, rtol=1e-5)
    assert_trees_close(saved_arrays(moved, 16), saved_arrays(alone, 16))


@pytest.mark.slow
def test_a_signal_to_one_saves_all_and_a_death_ends_all(launch, tmp_path):
    leader, other = processes = launch(
        *train(tmp_path, 10**6), "--set=train.checkpoint_every=999999", count=2
    )
    await_steps(leader, 2)
    other.send_signal(signal.SIGTERM)
    finish(processes, 143)
    [saved] = (tmp_path / "checkpoints").iterdir()
    assert int(saved.name) == metrics(tmp_path)[-1]["step"]

    leader, other = launch(*train(tmp_path, 10**6), "--set=train.checkpoint_every=999999", count=2)
    await_steps(leader, 2)
    other.kill()
    leader.communicate(timeout=120)
    assert leader.returncode not in (0, 143)


@pytest.mark.slow
def test_a_mistake_that_the_leader_finds_ends_all(launch, tmp_path):
    processes = launch(*train(tmp_path / "run", 4), "--set=data.train=missing.{lang}", count=2)
    assert all("missing.de" in log and "Traceback" not in log for _, log in finish(processes, 2))


@pytest.mark.slow
def test_decoding_few_and_unequal_sentences_equals_one_process(launch, run_copy, tmp_path):
    text = "3 Meter\n\nDonnerstag, 14. September 2017\n"
    [alone] = launch("translate", f"--workdir={run_copy}", stdin=subprocess.PIPE)
    expected, _ = alone.communicate(text)
    leader, other = launch("translate", f"--workdir={run_copy}", count=2, stdin=subprocess.PIPE)
    assert (leader.communicate(text)[0], other.communicate()[0]) == (expected, "")
    assert expected.count("\n") == 3

    (tmp_path / "t.de").write_text("3 Meter\n"), (tmp_path / "t.en").write_text("3 meters\n")
    flags = [f"--workdir={run_copy}", f"--set=data.test={tmp_path}/t.{{lang}}", "--json"]
    (summary, _), (silence, _) = finish(launch("eval", *flags, count=2, slurm=True))
    entry = json.loads(summary)["directions"]["de-en"]
    assert (entry["sentences"], silence) == (1, "")
    assert (run_copy / entry["hypotheses"]).read_text() == expected.splitlines(True)[0]


@pytest.mark.slow
def test_a_signal_in_a_later_run_of_a_sweep_stops_all_and_they_resume(launch, tmp_path):
    flags = ["--num_experts=2", "--set=decode.max_length=2", *train(tmp_path, 30)[1:]]
    leader, other = processes = launch("sweep", *flags, count=2)
    next(line for line in leader.stderr if line.startswith("Translating"))
    other.send_signal(signal.SIGTERM)
    finish(processes, 143)
    assert metrics(tmp_path / "dense")[-1]["step"] == 30
    assert [int(path.name) for path in (tmp_path / "e2/checkpoints").iterdir()] == [1]
    (table, _), (silence, _) = finish(launch("sweep", *flags, count=2))
    assert "95% interval" in table and not silence and (tmp_path / "report.html").exists()


AGREEING = """
import sys
from jax._src import distributed
from gshard_moe.cluster.processes import join, on_all

join(sys.argv[1], 2, int(sys.argv[2]))
assert [on_all(lambda: i, sum) for i in range(30)] == list(range(0, 60, 2))
print(len(distributed.global_state.client.key_value_dir_get("gshard_moe/main")))
"""


def test_old_messages_are_deleted_as_a_stream_may_never_end():
    address = free_address()
    commands = [[sys.executable, "-c", AGREEING, address, index] for index in "01"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    assert [int(process.communicate(timeout=120)[0]) for process in processes] == [2, 2]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--num_processes=2"], "together"),
        (["--coordinator=here", "--num_processes=2", "--process_id=0"], "HOST:PORT"),
        (["--coordinator=127.0.0.1:1", "--num_processes=2", "--process_id=2"], "from 0 to 1"),
    ],
)
def test_bad_cluster_flags(refusal, flags, words, tmp_path):
    assert words in refusal(*train(tmp_path, 1), *flags)


@pytest.mark.slow
def test_all_agree_on_the_last_step_of_a_budget_of_time(launch, tmp_path):
    flags = [flag for flag in train(tmp_path, 1) if not flag.startswith("--steps")]
    timed = "--set=train={time: 2s, checkpoint_every: 9999, optimizer: {schedule: wsd}}"
    finish(launch(*flags, timed, count=2))
    last = metrics(tmp_path)[-1]
    assert last["step"] == last["last_step"] > 2
    assert (tmp_path / f"checkpoints/{last['step']}").exists()
