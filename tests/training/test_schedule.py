"""Budgets and schedules, on a simulated clock."""

import json

import numpy as np
import pytest

from gshard_moe import UserError, load_config
from gshard_moe.config import OptimizerConfig, TrainConfig
from gshard_moe.training.schedule import Schedule, learning_rate


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("rsqrt", [0.1, 1, 0.5, 0.1**0.5 / 0.99**0.5]),
        ("flat_rsqrt", [1, 1, 0.5, 0.1**0.5 / 0.99**0.5]),
        ("linear", [0.1, 1, 2 / 3, 1 / 90]),
        ("cosine", [0.1, 1, 0.75, np.sin(np.pi / 180) ** 2]),
        ("wsd", [0.1, 1, 1, 1 / 21]),
        ("constant", [0.1, 1, 1, 1]),
    ],
)
def test_schedules(schedule, expected):
    config = OptimizerConfig(learning_rate=1, warmup_steps=10, schedule=schedule)
    assert [learning_rate(config, 99, n) for n in (1, 10, 40, 99)] == pytest.approx(expected)


def simulated(train, step_seconds, resumed_every=None):
    """The schedule at the end, the rate of each step, and the seconds that they took."""
    schedule, rates, seconds = Schedule(train, 0, 1, {}), [], 0
    while len(rates) < schedule.last_step:
        rates.append(schedule.rate(step := len(rates) + 1))
        seconds += step_seconds(step)
        if step == schedule.next_check:
            schedule.check(step, seconds)
        if resumed_every and step % resumed_every == 0:
            noted = json.loads(json.dumps(schedule.note() | {"seconds": seconds}))
            schedule = Schedule(train, step, 1, noted)
    return schedule, rates, seconds


MACHINES = {
    "steady": lambda step: 0.1,
    "slow to start": lambda step: 20 if step == 1 else 0.1,
    "slows down": lambda step: 0.1 if step < 1500 else 0.25,
    "speeds up": lambda step: 0.3 if step < 700 else 0.05,
    "noisy": lambda step: 0.1 * np.random.default_rng(step).lognormal(0, 0.4),
}


@pytest.mark.parametrize("resumed_every", [None, 777])
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", ["linear", "cosine", "wsd", "rsqrt"])
def test_a_budget_of_time_is_kept_and_can_be_repeated(name, machine, resumed_every):
    optimizer = OptimizerConfig(schedule=name, warmup_steps=50, learning_rate=1)
    train = TrainConfig(time="10m", optimizer=optimizer)
    schedule, rates, seconds = simulated(train, MACHINES[machine], resumed_every)
    assert seconds == pytest.approx(600, rel=0.02)
    assert name == "rsqrt" or rates[-1] < 0.002

    by_steps = train.updated(time=None, **schedule.settings())
    assert simulated(by_steps, lambda _: 1)[1] == rates
    assert len(by_steps.plans) < 40 if name in ("linear", "cosine") else not by_steps.plans


@pytest.mark.parametrize("name", ["linear", "wsd"])
def test_a_budget_below_one_step_ends_at_once(name):
    train = TrainConfig(time="1s", optimizer=OptimizerConfig(schedule=name))
    assert len(simulated(train, lambda _: 60)[1]) <= 3


@pytest.mark.parametrize(
    ("text", "stored", "seconds"),
    [
        ("25m", "25m", 1500),
        ("36h", "36h", 129_600),
        ("1h30m", "90m", 5400),
        ("1.5 Hours", "90m", 5400),
        ("25 min", "25m", 1500),
        ("2d", "48h", 172_800),
        ("0.5s", "0.5s", 0.5),
    ],
)
def test_times_as_people_write_them(text, stored, seconds):
    train = load_config("tiny", [f"train.time={text}"]).train
    assert (train.time, train.seconds) == (stored, seconds)


@pytest.mark.parametrize("text", ["25", "1:30:00", "1,5h", "-5m", "0s", "5ms", "2 months", "true"])
def test_an_unclear_time_is_refused(text):
    with pytest.raises(UserError, match="as in 90s, 25m or 36h"):
        load_config("tiny", [f"train.time={text}"])


def test_a_later_budget_replaces_an_earlier_one(tmp_path):
    (path := tmp_path / "timed.yaml").write_text("extends: tiny\ntrain: {time: 5m}")
    assert load_config(path).train.length == "5m"
    assert load_config(path, ["train.steps=7"]).train.length == "7 steps"
    assert load_config(path, ["train.steps=7", "train.epochs=2"]).train.length == "2 epochs"
    with pytest.raises(UserError, match="one budget"):
        load_config(path, ["train={steps: 7, time: 1h}"])
