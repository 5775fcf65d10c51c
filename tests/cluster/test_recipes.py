"""The launch recipes run against stand-ins for their tools, and give our commands valid flags."""

import importlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from jaxlib import xla_client
from ruamel.yaml import YAML

from gshard_moe.cli import flags

RECIPES = Path(__file__).parents[2] / "recipes"
FLAGS = ["--config=my.yaml", "--set=data.train='a b/$HOME.{lang}'"]
RECORDER = f"""#!{sys.executable}
import json, os, sys
with open(os.environ["CALLS"], "a") as file:
    print(json.dumps([sys.argv[1:], os.getsid(0)]), file=file)
sys.exit(sys.argv[1] == os.environ.get("FAILING"))
"""
GCLOUD = '#!/bin/bash\nlast=${@: -1}\nexec bash -c "${last#--command=}"\n'


def require_valid(arguments):
    importlib.import_module(f"gshard_moe.cli.{arguments[0]}").define(values := flags.Flags())
    flags.parse(values, arguments[1:])
    return values


@pytest.fixture
def calls(tmp_path):
    """Runs a recipe. Returns the arguments that our command got, and the session of each call."""
    (tools := tmp_path / "moe/.venv/bin").mkdir(parents=True)
    for name, text in {
        "gshard-moe": RECORDER,
        "srun": '#!/bin/sh\nexec "$@"',
        "gcloud": GCLOUD,
    }.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    (log := tmp_path / "calls").touch()

    def calls(recipe, *arguments, failing=""):
        env = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}", "CALLS": str(log)}
        env |= {"ZONE": "zone", "BUCKET": "bucket", "FAILING": failing}
        done = subprocess.run([RECIPES / recipe, *arguments], cwd=tmp_path, env=env, timeout=60)
        assert done.returncode == bool(failing)
        for _ in range(600):  # training may have been left to run in the background
            if len(lines := log.read_text().splitlines()) == 2 or failing:
                break
            time.sleep(0.05)
        return zip(*map(json.loads, lines), strict=True)

    return calls


@pytest.mark.parametrize("start", [["slurm.sh"], ["tpu_vm.sh", "start"]])
def test_doctor_and_then_train_get_the_flags_as_typed(calls, start):
    arguments, sessions = calls(*start, *FLAGS)
    assert arguments == (["doctor", *FLAGS], ["train", *FLAGS])
    assert all(require_valid(own).config == "my.yaml" for own in arguments)
    assert (sessions[0] != sessions[1]) == ("start" in start)


@pytest.mark.parametrize("start", [["slurm.sh"], ["tpu_vm.sh", "start"]])
def test_nothing_trains_if_doctor_fails(calls, start):
    assert next(calls(*start, *FLAGS, failing="doctor")) == (["doctor", *FLAGS],)


@pytest.mark.slow
def test_a_corpus_is_prepared_on_the_cluster_that_the_recipe_starts(tmp_path):
    (srun := tmp_path / "srun").write_text('#!/bin/sh\nshift\nexec "$@" --host=127.0.0.1')
    srun.chmod(0o755)
    env = {"SLURMD_NODENAME": "127.0.0.1", "SLURM_JOB_ID": str(os.getpid())}
    env["PATH"] = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.defpath])
    recipe = [RECIPES / "slurm_prepare.sh", "--config=tiny", f"--output={tmp_path}/a b"]
    subprocess.run(recipe, env=os.environ | env, timeout=300, check=True)
    assert (tmp_path / "a b/manifest.json").exists()


def test_the_parts_of_the_kubernetes_recipe_agree():
    service, job = YAML(typ="safe").load_all(RECIPES / "kubernetes.yaml")
    pod = job["spec"]["template"]["spec"]
    [container] = pod["containers"]
    values = require_valid(container["command"][1:] + container["args"])
    assert values.num_processes == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert pod["subdomain"] == service["metadata"]["name"]
    assert service["spec"]["selector"] == {"job-name": job["metadata"]["name"]}


@pytest.mark.parametrize(
    ("status", "is_disrupted", "action"),
    [
        (143, False, "Ignore"),
        (143, True, "Ignore"),
        (137, True, "Ignore"),
        (137, False, "Count"),
        (1, False, "Count"),
        (2, False, "FailJob"),
    ],
)
def test_only_crashes_count_against_the_backoff_limit(status, is_disrupted, action):
    _, job = YAML(typ="safe").load_all(RECIPES / "kubernetes.yaml")

    def matches(rule):
        if codes := rule.get("onExitCodes"):
            return (status in codes["values"]) == (codes["operator"] == "In")
        disruption = {"type": "DisruptionTarget", "status": "True"}
        return is_disrupted and disruption in rule["onPodConditions"]

    rules = job["spec"]["podFailurePolicy"]["rules"]
    assert next((rule["action"] for rule in rules if matches(rule)), "Count") == action


@pytest.mark.parametrize("recipe", ["slurm.sh", "kubernetes.yaml"])
def test_jax_reads_the_share_of_memory_beside_its_current_variable(monkeypatch, recipe):
    [(name, share)] = re.findall(r"(XLA_\w+)\D+([\d.]+)", (RECIPES / recipe).read_text())
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.5")  # JAX refuses the old name beside it
    monkeypatch.setenv(name, share)
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.9
