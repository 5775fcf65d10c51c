from types import SimpleNamespace

import psutil
import pytest

from gshard_moe.hardware import memory
from gshard_moe.sharding import make_mesh

MIB = 2**20
FREE, USED = 9000, 100
V1_UNLIMITED = 2**63 // MIB


@pytest.mark.parametrize(
    ("cgroups", "limits", "at_hand"),
    [
        pytest.param(
            "0::/slurm/job_7/step_0/task_0",
            {
                "slurm/job_7/step_0/task_0/memory.max": "max",
                "slurm/job_7/step_0/memory.max": 4000,
                "slurm/job_7/memory.max": 3000,
                "slurm/job_8/memory.max": 1000,
            },
            3000 - USED,
            id="Slurm, version 2",
        ),
        pytest.param(
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/",
            {
                "memory/slurm/job_7/step_0/memory.limit_in_bytes": 2000,
                "memory/slurm/job_7/memory.limit_in_bytes": 3000,
                "memory/other/memory.limit_in_bytes": 1000,
                "memory/memory.limit_in_bytes": V1_UNLIMITED,
            },
            2000 - USED,
            id="Slurm, version 1",
        ),
        pytest.param("0::/", {"memory.max": 500}, 500 - USED, id="container, version 2"),
        pytest.param(
            "4:memory:/pods/cri-containerd:1f",
            {"memory/memory.limit_in_bytes": 500},
            500 - USED,
            id="container, version 1",
        ),
        pytest.param("0::/user", {"user/memory.max": "max"}, FREE, id="no limit"),
        pytest.param(None, {}, FREE, id="no cgroups"),
    ],
)
def test_the_tightest_cgroup_counts(tmp_path, monkeypatch, cgroups, limits, at_hand):
    if cgroups:
        (tmp_path / "own").write_text(f"{cgroups}\n")
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit if limit == 'max' else limit * MIB}\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    machine = SimpleNamespace(available=FREE * MIB, free=0, rss=USED * MIB, vms=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(psutil, "swap_memory", lambda: machine)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: machine)
    assert memory.memory_at_hand(make_mesh()) == at_hand * MIB
