"""What cannot work is refused at once, and Ctrl-C works at any moment."""

import os
import shlex
import signal
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe import UserError, load_config
from gshard_moe.cli import flags, main
from tests.commands import argv

LOST_INTERRUPT = """
import gc, signal, time
from gshard_moe.cli import main, train

def in_a_callback():
    gc.callbacks.append(lambda *_: signal.raise_signal(signal.SIGINT))
    gc.collect()

def caught():
    try:
        signal.raise_signal(signal.SIGINT)
    except BaseException:
        pass

def in_an_import():
    try:
        signal.raise_signal(signal.SIGINT)
    except BaseException:
        raise ImportError("initialization failed")

train.run = lambda values: ({place}(), time.sleep(30))
main(["train"])
"""


@pytest.mark.parametrize("place", ["in_a_callback", "caught", "in_an_import"])
def test_ctrl_c_is_never_lost(place):
    program = [sys.executable, "-c", LOST_INTERRUPT.format(place=place)]
    done = subprocess.run(program, capture_output=True, text=True, timeout=25)
    assert (done.returncode, done.stderr) == (130, "Error: Interrupted.\n")


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0, 0.4, 1, 2.5])
def test_ctrl_c_while_training_starts(seconds, tmp_path):
    command = argv("train", "--config=tiny", "--steps=100000", f"--workdir={tmp_path}")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        while "jaxlib" not in (tmp_path / f"/proc/{process.pid}/maps").read_text():
            time.sleep(0.01)
        time.sleep(seconds)
        os.killpg(process.pid, signal.SIGINT)
        _, log = process.communicate(timeout=300)
    assert process.returncode == 130 and "Traceback" not in log


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--num_experts=100000000", "Lower model.num_experts"),
        ("--set=model.width=1e7", "model.width"),
        ("--set=data.batch_rows=1e9", "data.batch_rows"),
        ("--set=data.row_length=1e6", "Lower data.row_length"),
    ],
)
def test_training_that_cannot_fit_is_refused(flag, advice, tmp_path, refusal):
    message = refusal("train", "--config=tiny", f"--workdir={tmp_path / 'run'}", *flag.split())
    assert "is at hand" in message and advice in message and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_memory_cap_counts(tmp_path):
    command = argv("train", "--config=tiny", "--num_experts=100000", f"--workdir={tmp_path}")
    done = subprocess.run(
        ["prlimit", f"--data={6 << 30}", *command], capture_output=True, text=True
    )
    assert done.returncode == 2 and "Lower model.num_experts" in done.stderr


def test_beams_and_copies_that_cannot_fit_are_refused(trained, tmp_path, refusal):
    for flag in "--beam_size=1e6", "--max_length=1e9":
        assert "Lower decode.beam_size" in refusal("eval", f"--workdir={trained}", flag)
    output = f"--output={tmp_path / 'out'}"
    assert "is at hand" in refusal("resize", f"--workdir={trained}", output, "--num_experts=8e8")


def steps_flag(text):
    values = flags.Flags()
    flags.number(values, "steps", "")
    flags.parse(values, [f"--steps={text}"])
    return values.steps


def steps_key(text):
    return load_config("tiny", [f"train.steps={text}"]).train.steps


def steps_in_a_mapping(text):
    return load_config("tiny", [f"train={{steps: {text}, log_every: 5}}"]).train.steps


@pytest.mark.parametrize("read", [steps_flag, steps_key, steps_in_a_mapping])
def test_a_flag_is_read_as_its_key_is(read):
    assert [read(text) for text in ("1e3", "1_000", "1000.0", "+1000", "01000")] == [1000] * 5
    fixes = {"10,000": "10000", "1,000,000": "1000000", "10k": "10000", "1.5": "it as in 1000"}
    for text, fix in fixes.items():
        with pytest.raises(UserError, match=f"steps.*[Ww]rite {fix}"):
            read(text)


def test_a_decimal_comma_is_named_and_a_list_is_left_alone(tmp_path):
    (tmp_path / "a.yaml").write_text("extends: tiny\ntrain: {optimizer: {learning_rate: 0,001}}")
    with pytest.raises(UserError, match=r"at train\.optimizer\.learning_rate\. Write 0\.001"):
        load_config(tmp_path / "a.yaml")
    config = load_config("tiny", ["model.routing.options={a: [1,2], b: '1,2', c: 1,d: 2}"])
    assert config.model.routing.options == {"a": [1, 2], "b": "1,2", "c": 1, "d": 2}


@pytest.mark.parametrize(
    "twice", ["--workdir=a --workdir=b", "--steps 1 --steps=2", "--profile --noprofile"]
)
def test_a_flag_that_is_given_twice_is_refused(twice, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--config=tiny", *twice.split()])
    assert "is given more than once" in capsys.readouterr().err


def test_a_closed_standard_output_is_named():
    program = f"{shlex.join(argv('plan', '--config=tiny'))} >&-"
    done = subprocess.run(program, shell=True, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.startswith("Error: Standard output is closed.")


@pytest.mark.parametrize("library", [jnp, np])
def test_running_out_of_memory_is_explained(library, monkeypatch, capsys):
    monkeypatch.setattr("gshard_moe.cli.train.run", lambda _: library.ones(2**50).sum().item())
    with pytest.raises(SystemExit, match="1"):
        main(["train"])
    assert capsys.readouterr().err.startswith("Error: Out of memory.")


def test_a_longer_row_needs_no_other_change():
    config = load_config("tiny", ["data.row_length=200"])
    assert config.model.routing.group_size % 200 == 0
    with pytest.raises(UserError, match="group_size to 200"):
        load_config("tiny", ["data.row_length=200", "model.routing.group_size=128"])
