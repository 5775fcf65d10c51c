import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from gshard_moe.cluster import launchers
from gshard_moe.cluster.launchers import Launch, find_launch
from gshard_moe.errors import UserError
from tests.cluster.running import finish, train
from tests.commands import argv, command, free_address

# As Open MPI 5.0 sets them, here for two hosts.
OPEN_MPI = {
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "OMPI_COMM_WORLD_RANK": "3",
    "PMIX_NAMESPACE": "prterun-gpu-01-6022@1",
    "PMIX_HOSTNAME": "gpu-02",
    "JAX_COORDINATOR_PORT": "7",
}
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": "12"}
POD_NAME = "moe-12.peers.default.svc.cluster.local"


@pytest.fixture
def found(monkeypatch):
    def found(variables, coordinator=None, count=None, name="host"):
        with monkeypatch.context() as patch:
            patch.setattr(socket, "getfqdn", lambda: name)
            for key, value in variables.items():
                patch.setenv(key, value)
            return find_launch(coordinator, count, None)

    return found


def test_open_mpi_on_several_hosts(found):
    assert found(OPEN_MPI) == Launch("gpu-01:7", 4, 3)
    assert found(OPEN_MPI | {"SLURM_STEP_NUM_TASKS": "2"}) == Launch("gpu-01:7", 4, 3)
    assert found(OPEN_MPI, "other:1") == Launch("other:1", 4, 3)
    assert found(OPEN_MPI | {"OMPI_MCA_orte_hnp_uri": "1.0;tcp://a:1"}) == (None, 4, 3, "ompi")
    assert found(OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": "1"}) is None
    first = OPEN_MPI | {"OMPI_COMM_WORLD_RANK": "0"}
    assert found(first | {"PMIX_HOSTNAME": "gpu-01.example"}) == Launch("gpu-01:7", 4, 0)
    with pytest.raises(UserError, match="Add --coordinator"):
        found(first)


def test_kubernetes(found):
    leader = "moe-0.peers.default.svc.cluster.local:8476"
    assert found(POD, count=16, name=POD_NAME) == Launch(leader, 16, 12)
    assert found(POD, "a:1", 16) == Launch("a:1", 16, 12)
    assert found(POD, name="moe-12") is None
    assert found(POD, count=1, name=POD_NAME) is None
    for options, words in [
        ({"name": POD_NAME}, "Set --num_processes"),
        ({"count": 16, "name": "moe-12"}, "headless Service"),
        ({"count": 8, "name": POD_NAME}, "from 0 to 7"),
    ]:
        with pytest.raises(UserError, match=words):
            found(POD, **options)


@pytest.fixture
def tpus(monkeypatch):
    monkeypatch.setattr(launchers.jax, "config", type("", (), {"values": {"jax_platforms": None}}))
    chips = "num_available_tpu_chips_and_device_id"
    monkeypatch.setattr(launchers.hardware_utils, chips, lambda: (4, None))


@pytest.mark.parametrize("name", ["TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES"])
def test_tpus_that_the_environment_describes(found, tpus, name):
    assert found({}) is None  # as TPU_SKIP_MDS_QUERY is set
    assert found(POD | {name: "a:1,b:1"}, name=POD_NAME) == Launch(method=None)
    assert found({name: "a", "MEGASCALE_NUM_SLICES": "2"}) == Launch(method=None)


@pytest.mark.parametrize(
    "variables",
    [
        {"TPU_PROCESS_ADDRESSES": "local"},  # Kaggle
        {"TPU_WORKER_HOSTNAMES": "localhost", "MEGASCALE_NUM_SLICES": "1"},
        {
            "TPU_PROCESS_ADDRESSES": "localhost:8476",
            "TPU_WORKER_HOSTNAMES": "a,b",
        },  # one of a slice
    ],
)
def test_one_tpu_host_waits_for_nobody(found, tpus, monkeypatch, variables):
    assert found(variables) is None
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    assert found(variables) is None


@pytest.mark.slow
def test_a_real_mpirun(tmp_path):
    if not (mpirun := os.environ.get("GSHARD_MOE_TEST_MPIRUN") or shutil.which("mpirun")):
        pytest.skip("needs Open MPI's mpirun")
    options = "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"
    subprocess.run([mpirun, *options, *argv(*train(tmp_path, 2))], check=True, timeout=600)
    assert json.loads((tmp_path / "run.json").read_text())["processes"] == 2


CACHING = """
import sys
import jax
from gshard_moe.cli import flags, train
from gshard_moe.cluster import compiled
from gshard_moe.cli.devices import running_jax

if sys.argv[1] == "accelerators":  # whose processes have the same keys
    compiled._devices_in_keys = str
train.define(values := flags.Flags())
flags.parse(values, sys.argv[2:])
with running_jax(values):
    found = jax.process_count(), jax.config.jax_enable_compilation_cache
    print(*found, jax.config.jax_compilation_cache_dir, file=sys.stderr)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "folders", "is_kept"),
    [
        ("cpus", "a", True),
        ("cpus", "aa", False),
        ("accelerators", "aa", True),
        ("accelerators", "ab", False),
    ],
)
def test_pods_keep_compiled_programs_only_if_all_will_find_them(
    tmp_path, devices, folders, is_kept
):
    address = free_address()
    flags = [f"--coordinator={address}", f"--num_processes={len(folders)}"]
    flags += ["--process_id=0"] * (len(folders) == 1)  # joins, as on a TPU VM of one host

    def pod(index, folder):
        env = os.environ | POD | {"JOB_COMPLETION_INDEX": str(index)}
        env |= {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / folder)}
        program = [sys.executable, "-c", CACHING, devices, *flags]
        return subprocess.Popen(program, env=env, stderr=subprocess.PIPE, text=True)

    logs = [log for _, log in finish([pod(*own) for own in enumerate(folders)])]
    for log, folder in zip(logs, folders, strict=True):
        assert log.endswith(f"{len(folders)} {is_kept} {tmp_path / folder}\n")
    assert ("Not all processes see" in logs[0]) == (folders == "ab")
    assert not list(tmp_path.glob("*/*"))


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = f"--coordinator=127.0.0.1:{taken.getsockname()[1]}", "--num_processes=2"
        done = command(*train(tmp_path, 1), *flags, "--process_id=0", status=2)
    assert "cannot listen on port" in done.stderr
