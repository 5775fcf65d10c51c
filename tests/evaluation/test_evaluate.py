import shutil

import jax
import pytest

import gshard_moe
from gshard_moe.evaluation.held_out import HeldOut

TWO_SETS = "data.test=[{name: a, path: cldr}, {name: b, path: cldr}]"


@pytest.fixture
def compilations():
    """Counts the programs that a function compiles, or takes from the disk's cache."""
    events = []

    def listen(event, duration, **_):
        events.append(event)

    def count(work):
        jax.clear_caches()
        events.clear()
        work()
        return events.count("/jax/core/compile/backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield count
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.slow
def test_more_checkpoints_and_sets_compile_nothing_more(run_copy, compilations):
    # Copies of one checkpoint, as the shapes that decoding needs may depend on what it writes.
    for step in "200", "400":
        shutil.rmtree(run_copy / "checkpoints" / step)
        shutil.copytree(run_copy / "checkpoints/600", run_copy / "checkpoints" / step)
    found = []

    def score_all():
        found.extend(gshard_moe.evaluate(run_copy, step="all", overrides=[TWO_SETS]))

    def compare_two():
        shutil.rmtree(run_copy / "eval")
        gshard_moe.compare(run_copy, run_copy, step=(200, 400))

    once = compilations(lambda: gshard_moe.evaluate(run_copy))
    assert compilations(score_all) == compilations(compare_two) == once > 0
    assert [(x["name"], x["step"]) for x in found] == [
        (n, s) for n in "ab" for s in (200, 400, 600)
    ]


def test_all_goes_on_when_the_trainer_removes_checkpoints(run_copy, monkeypatch):
    digest = gshard_moe.evaluate(run_copy, step=200)["measured"]["checkpoint"]["digest"]
    translate = HeldOut.translate

    def translate_during_removal(*arguments):
        for step in "200", "400":
            shutil.rmtree(run_copy / "checkpoints" / step, ignore_errors=True)
        return translate(*arguments)

    monkeypatch.setattr(HeldOut, "translate", translate_during_removal)
    first, last = gshard_moe.evaluate(run_copy, step="all")
    assert (first["step"], last["step"]) == (200, 600) and first["mean_chrf"] < last["mean_chrf"]
    assert first["measured"]["checkpoint"]["digest"] == digest
