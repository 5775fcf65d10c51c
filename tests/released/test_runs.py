"""Run folders of each release give the results that they gave then."""

import json
import shutil

import jax
import pytest

from tests.commands import metrics, settings
from tests.released.observe import FIRST, HERE, observe, output

RESULTS = {
    release: json.loads((HERE / release / "results.json").read_text("utf-8"))
    for release in ("c5eb914", "ffb4b15")
}
CASES = [
    (release, run, action)
    for release, runs in RESULTS.items()
    for run, actions in runs.items()
    for action in actions
    if (run, action) != ("muon", "resize")  # which has a test of its own
]
TOLERANCE = 1e-4  # for rounding, which varies with the mesh, the processor and JAX


def assert_same(found, expected):
    def by_path(tree):
        return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}

    def near(leaf):
        return leaf if isinstance(leaf, str) else pytest.approx(leaf, TOLERANCE, TOLERANCE / 10)

    assert by_path(found) == by_path(jax.tree.map(near, expected))


@pytest.mark.parametrize(("release", "run", "action"), CASES)
@pytest.mark.slow
def test_on_one_device(release, run, action):
    assert_same(observe(release, run, action), RESULTS[release][run][action])


@pytest.mark.parametrize(
    ("run", "action"),
    [
        ("adamw", "resume_and_score"),
        ("muon", "decode"),
        ("muon", "resume_and_score"),
        ("adafactor", "decode"),
        ("adafactor", "resume_and_score"),
        ("export", "resize"),
    ],
)
@pytest.mark.eight_devices
@pytest.mark.slow
def test_on_eight_devices(run, action):
    assert_same(observe("c5eb914", run, action), RESULTS["c5eb914"][run][action])


@pytest.mark.slow
def test_more_experts_give_much_the_same_translations():
    """Growing draws new weights for the router, and a seed no longer gives those of the release."""
    found, expected = observe("c5eb914", "muon", "resize"), RESULTS["c5eb914"]["muon"]["resize"]
    pairs = [(new[0], old[0]) for new, old in zip(found, expected, strict=True)]
    assert sum(new["text"] == old["text"] for new, old in pairs) >= len(pairs) - 1
    assert all(new["score"] == pytest.approx(old["score"], abs=0.05) for new, old in pairs)


@pytest.mark.slow
def test_a_run_resumes_as_it_was_from_a_preset_that_has_since_got_faster(tmp_path):
    for name in ("muon", "text"):
        shutil.copytree(FIRST / name, tmp_path / name)
    folder, expected = tmp_path / "muon", RESULTS["c5eb914"]["muon"]["resume_and_score"]["metrics"]
    shutil.copy(folder / "config.yaml", preset := tmp_path / "text" / "preset.yaml")
    changes = "model.dtype=auto", "train.log_every=1"
    flags = f"--config={preset}", f"--workdir={folder}", f"--steps={expected[-1]['step']}"
    output("train", *flags, *settings(*changes, "train.eval_every=0"))
    assert_same([line["loss"] for line in metrics(folder)], [line["loss"] for line in expected])
