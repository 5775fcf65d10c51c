"""Run folders of the release give the results that they gave then, on one device and on eight."""

import json
import os
import shutil
import subprocess
import sys

import jax
import pytest

from tests.commands import metrics, settings
from tests.released.observe import STORED, observe, output

RESULTS = json.loads((STORED / "results.json").read_text("utf-8"))

TOLERANCE = 1e-4  # for rounding, which varies with the mesh, the processor and JAX


def assert_same(found, expected):
    def by_path(tree):
        return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}

    def near(leaf):
        return leaf if isinstance(leaf, str) else pytest.approx(leaf, TOLERANCE, TOLERANCE / 10)

    assert by_path(found) == by_path(jax.tree.map(near, expected))


@pytest.mark.parametrize("run", RESULTS)
@pytest.mark.slow
def test_on_one_device(run, common, request):
    actions = ["decode", "resume_and_score"]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.released.observe", run, *actions],
        capture_output=True,
        text=True,
        timeout=900,
        cwd=request.config.rootpath,
        env=env,
    )
    assert done.returncode == 0, done.stderr
    assert_same(json.loads(done.stdout), {action: RESULTS[run][action] for action in actions})


@pytest.mark.parametrize("action", ["decode", "resume_and_score", "resize"])
@pytest.mark.parametrize("run", RESULTS)
@pytest.mark.slow
def test_on_eight_devices(run, action):
    assert_same(observe(run, action), RESULTS[run][action])


def test_a_run_resumes_as_it_was_from_a_preset_that_has_since_got_faster(tmp_path):
    for name in ("muon", "text"):
        shutil.copytree(STORED / name, tmp_path / name)
    folder, expected = tmp_path / "muon", RESULTS["muon"]["resume_and_score"]["metrics"]
    shutil.copy(folder / "config.yaml", preset := tmp_path / "text" / "preset.yaml")
    changes = "model.dtype=auto", "train.optimizer.expert_iterations=1", "train.log_every=1"
    flags = f"--config={preset}", f"--workdir={folder}", f"--steps={expected[-1]['step']}"
    output("train", *flags, *settings(*changes, "train.eval_every=0"))
    assert_same([line["loss"] for line in metrics(folder)], [line["loss"] for line in expected])
