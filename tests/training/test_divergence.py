import math

import numpy as np
import pytest

from gshard_moe.training.divergence import Diverged, LossMonitor

USUAL = (
    2 + 8 * np.exp(-np.arange(300) / 40) + np.random.default_rng(0).normal(0, 0.1, 300)
).tolist()


def follow(losses, saves=(), checkpoint=None, doubt=None):
    monitor = LossMonitor(32_000, checkpoint, doubt or {})
    for step, loss in enumerate(losses, (checkpoint or 0) + 1):
        monitor.add(step, loss)
        if step in saves:
            monitor.note_saved(step)
    return monitor


@pytest.mark.parametrize(
    "losses",
    [
        [*np.linspace(11, 16, 200), *USUAL],  # a rough warm-up
        [*USUAL, *[1e6] * 5, *USUAL[-100:]],
        [*USUAL, *np.linspace(11, 2, 400)],  # a spike that takes long to heal
        [*USUAL, *([40] * 3 + [2] * 17) * 20],
        [*USUAL, math.nan, 2],
        [loss - 20 for loss in USUAL],  # an objective of one's own
        [loss * 1000 for loss in USUAL],
    ],
)
def test_spikes_and_warm_up_pass(losses):
    assert not follow(losses).doubt


@pytest.mark.parametrize(
    ("tail", "step"), [([2.5e8] * 99, 320), ([30] * 99, 350), ([30, 30, 3] * 33, 374)]
)
def test_a_lasting_blow_up_is_a_divergence(tail, step):
    with pytest.raises(Diverged, match=f"in step {step}"):
        follow([*USUAL, *tail])


def test_a_checkpoint_is_judged_by_the_step_after_it():
    assert follow([*USUAL, 2], saves=[200, 300]).last_sound == 300
    assert follow([*USUAL, 7], saves=[200, 300]).last_sound == 200


def test_doubt_outlives_a_restart_but_new_data_sets_a_new_level():
    doubt = follow([*USUAL, 7], saves=[200]).doubt
    assert follow([7] * 9, [305], 301, doubt).last_sound == 200
    assert follow([20] * 99, [305], 301).last_sound == 305
