"""Dividing GPUs, with a stand-in for CUDA's driver that only names them."""

import ctypes
import json
import os
import shutil
import subprocess
import sys

import jax
import pytest

from gshard_moe.cluster import gpus
from gshard_moe.errors import UserError
from tests.cluster.running import finish
from tests.commands import free_address

# It has a GPU for each letter of $GPUS, and runs the CUDA of $CUDA.
DRIVER = """
#include <cstdlib>
#include <cstring>
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { *version = atoi(getenv("CUDA")); return 0; }
int cuDeviceGetCount(int* count) { *count = strlen(getenv("GPUS")); return 0; }
int cuDeviceGet(int* device, int place) { *device = place; return 0; }
int cuDeviceGetUuid_v2(char* uuid, int i) { memset(uuid, getenv("GPUS")[i], 16); return 0; }
}
"""
JOINING = """
import json, sys
import jax
from gshard_moe.cli import flags, train
from gshard_moe.cli.devices import running_jax
from gshard_moe.cluster.gpus import idle_hardware

train.define(values := flags.Flags())
flags.parse(values, sys.argv[1:])
with running_jax(values):
    found = jax.config.values["jax_cuda_visible_devices"], list(idle_hardware())
    print(json.dumps(found), file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("seen", "shares"),
    [
        (["abcd", "efgh"], [[0, 1, 2, 3]] * 2),  # a process on each host
        (["abcd", "efgh"] * 2, [[0, 1], [0, 1], [2, 3], [2, 3]]),  # dealt out in turn
        (["a", "b"], [[0], [0]]),  # divided by the launcher already
        (["abcd"] * 3, [[0], [1], [2]]),
    ],
)
def test_each_process_gets_gpus_of_its_own(seen, shares):
    assert [list(gpus.own_share(seen, i)) for i in range(len(seen))] == shares


def test_too_many_processes_are_refused():
    with pytest.raises(UserError, match="3 processes share 2 GPU"):
        gpus.own_share(["ab"] * 3, 0)


@pytest.mark.eight_devices
def test_idle_gpus_and_nodes_are_named(monkeypatch):
    assert not list(gpus.idle_hardware())
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(gpus, "visible_gpus", lambda: list("abcdefghij"))
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    of_gpus, of_nodes = gpus.idle_hardware()
    assert "2 of 10 GPUs are idle" in of_gpus and "Start it with srun" in of_nodes


@pytest.fixture
def driver(tmp_path):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    build = "c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"
    subprocess.run(build, input=DRIVER, text=True, check=True)
    return tmp_path / "libcuda.so.1"


@pytest.mark.parametrize(
    ("cuda", "words", "extra"),
    [
        ("12080", "for CUDA 12, and the cuda extra needs driver 580", "'.[cuda12]'"),
        ("13000", "Install its plug-in", "'.[cuda]'"),
    ],
)
def test_a_driver_that_is_too_old_is_named(driver, monkeypatch, cuda, words, extra):
    monkeypatch.setenv("CUDA", cuda)
    monkeypatch.setattr(gpus, "_driver", lambda: ctypes.CDLL(driver))
    monkeypatch.setattr(gpus, "visible_gpus", lambda: ["a"])
    [warning] = gpus.idle_hardware()
    assert "JAX runs on the CPU" in warning and words in warning and extra in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seen", "shares"), [(["abcd"] * 2, ["0,1", "2,3"]), (["ab", "cd"], ["0,1"] * 2)]
)
def test_real_processes_under_slurm(driver, seen, shares):
    address = free_address()

    def task(index):
        env = os.environ | {"LD_LIBRARY_PATH": str(driver.parent), "GPUS": seen[index]}
        env |= {"CUDA": "13000"}
        env |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_LOCALID": "0"}
        env |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": str(index)}
        del env["JAX_PLATFORMS"]
        program = [sys.executable, "-c", JOINING, f"--coordinator={address}"]
        return subprocess.Popen(program, env=env, stderr=subprocess.PIPE, text=True)

    found = [json.loads(log.splitlines()[-1]) for _, log in finish([task(0), task(1)])]
    assert [own for own, _ in found] == shares
    assert all("leaves 4 GPU(s) idle" in idle for _, [idle] in found)
