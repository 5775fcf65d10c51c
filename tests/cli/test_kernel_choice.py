"""What `train` picks on this machine, and what it says and stores of that."""

import functools
import json
import os

import pytest

from gshard_moe.kernels.choice import fastest_dtype
from gshard_moe.kernels.native import library
from gshard_moe.runs.record import Record
from tests.commands import command, metrics, settings
from tests.stored import in_process

pytestmark = pytest.mark.slow


def train(folder, *flags, **variables):
    """Returns the log, and the kernels that the run folder records."""
    flags = "--config=tiny", f"--workdir={folder}", *settings("data.dev=[]"), *flags
    run = functools.partial(command, env=os.environ | variables) if variables else in_process
    done = run("train", *flags)
    return done.stderr, json.loads((folder / "run.json").read_text())["kernels"]


def test_auto_is_recorded_and_a_resumed_run_keeps_its_dtype(tmp_path):
    auto, fastest = "--set=model.dtype=auto", fastest_dtype()
    log, kernels = train(tmp_path / "new", "--steps=1", auto)
    assert f"Kernels: dtype {fastest}, products {kernels['products']}, " in log
    assert Record.open(tmp_path / "new").config.model.dtype == kernels["dtype"] == fastest

    other = "float32" if fastest == "bfloat16" else "bfloat16"
    train(tmp_path / "old", "--steps=1", f"--set=model.dtype={other}")
    log, kernels = train(tmp_path / "old", "--steps=2", auto)
    assert kernels["dtype"] == other and "model.dtype" not in log


@pytest.mark.parametrize("compiler", ["missing", "g++ '", " "])
def test_an_odd_compiler_is_no_crash(compiler, monkeypatch, caplog):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(library, "_part", library._part.__wrapped__)
    assert not library._can_build.__wrapped__() and "Install a C++ compiler" in caplog.text


def test_without_a_compiler_it_says_so_and_learns_the_same(trained, tmp_path):
    log, kernels = train(tmp_path, "--steps=10", CXX=str(tmp_path / "missing"))
    assert log.count("Install a C++ compiler") == 1 and "native" not in kernels.values()
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(metrics(trained)[0]["loss"], rel=1e-4)
