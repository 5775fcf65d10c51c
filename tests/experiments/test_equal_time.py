import itertools

import pytest
from etils import epath

from gshard_moe import load_config
from gshard_moe.experiments import equal_time
from gshard_moe.experiments.arms import by_count


@pytest.mark.parametrize(("steps", "trials", "size"), [(100, 1, 4), (9600, 2, 40), (10**6, 5, 40)])
def test_trials_take_a_small_share_of_a_run(steps, trials, size, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(equal_time, "_trial", lambda *given: calls.append(given[:2]) or 1.0)
    arms = by_count(load_config("tiny", [f"train.steps={steps}"]), [4])
    equal_time.at_equal_time(arms, epath.Path(tmp_path), None)
    there_and_back = itertools.cycle([*arms, *reversed(arms)])
    assert calls == [(next(there_and_back), size) for _ in range(2 * trials)]


def test_a_machine_that_slows_down_does_not_cost_the_later_arm_its_steps(tmp_path, monkeypatch):
    slowness = itertools.chain([1.0] * 5, itertools.repeat(1.3))

    def trial(arm, *_):
        return next(slowness) * (2 if arm.config.model.num_experts > 1 else 1)

    monkeypatch.setattr(equal_time, "_trial", trial)
    arms = by_count(load_config("tiny", ["train.steps=100000"]), [4])
    _, experts = equal_time.at_equal_time(arms, epath.Path(tmp_path), None)
    assert experts.config.train.steps == 50_000
