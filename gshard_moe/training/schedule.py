"""The step at which a budget of steps, epochs or time ends, and each step's learning rate."""

import math
from collections.abc import Mapping
from typing import Any

from gshard_moe.config import OptimizerConfig, TrainConfig
from gshard_moe.config.run import ENDLESS, steps_for

_NEGLIGIBLE = 0.005  # a change in the last step, as a share of it
_LEAST_CHECKS = 20  # of the clock in a run


def learning_rate(config: OptimizerConfig, last_step: int, step: int) -> float:
    """The rate at `step`, counted from 1. Every schedule peaks at `config.learning_rate`."""
    warmup = max(config.warmup_steps, 1)
    rise = min(step / warmup, 1)
    rsqrt = math.sqrt(warmup / max(step, warmup))
    start = decay_start(config, last_step) if config.schedule == "wsd" else warmup
    done = max(step - start, 0) / max(last_step + 1 - start, 1)
    shapes = {
        "rsqrt": rise * rsqrt,
        "flat_rsqrt": rsqrt,
        "linear": rise * (1 - done),
        "wsd": rise * (1 - done),
        "cosine": rise * (1 + math.cos(math.pi * done)) / 2,
        "constant": rise,
    }
    return config.learning_rate * shapes[config.schedule]


def decay_start(config: OptimizerConfig, last_step: int) -> int:
    """The last step before the decay of `wsd`. Other schedules have no such decay."""
    if config.schedule != "wsd":
        return last_step
    return max(last_step - math.ceil(round(config.decay_share * last_step, 6)), 1)


class Schedule:
    """Turns the budget into a last step. A budget of time revises that as the speed shows.

    The rates depend on the `plans` alone, and never on the clock, so they can be repeated.
    """

    def __init__(
        self, train: TrainConfig, step: int, epoch_steps: float, noted: Mapping[str, Any]
    ) -> None:
        """`noted` has the `epochs` and `seconds` up to `step`, and what `note` gave there."""
        self._train, self._optimizer = train, train.optimizer
        self._marks: list[tuple[int, float]] = []  # steps, and the seconds up to them
        self.next_check: int | None = None
        # From each of these steps on, the last step that the run aimed at.
        self.plans = [(1, ENDLESS)]
        if train.seconds:
            if noted.get("seconds"):
                self.plans = [(first, last) for first, last in noted.get("plans", self.plans)]
                if noted.get("time") != train.time:
                    self._plan(step, noted["seconds"], noted["seconds"] / step)
            self.next_check = step + 1
        elif train.epochs:
            self.plans = [(1, step + steps_for(train.epochs - noted["epochs"], epoch_steps))]
        elif train.plans and train.plans[-1][1] == train.steps:
            self.plans = list(train.plans)
        else:
            self.plans = [(1, train.steps)]

    @property
    def last_step(self) -> int:
        return self.plans[-1][1]

    @property
    def decay_start(self) -> int:
        return decay_start(self._optimizer, self.last_step)

    def rate(self, step: int) -> float:
        last_step = next(last for first, last in reversed(self.plans) if first <= step)
        return learning_rate(self._optimizer, last_step, step)

    def note(self) -> dict[str, Any]:
        """What a checkpoint needs to go on with a budget of time."""
        return {"time": self._train.time, "plans": self.plans}

    def settings(self) -> dict[str, Any]:
        """The keys of `train` that give the same rates without a budget of time or epochs."""
        return {"steps": self.last_step, "plans": self.plans if self.plans[1:] else []}

    def check(self, step: int, seconds: float) -> None:
        """Call it at `next_check`, with the same `seconds` of training in every process."""
        self.next_check = None
        if step > self.decay_start:  # a decay that has begun keeps its length
            return
        self._marks.append((step, seconds))
        first = self._marks[0][0]
        if step > first:  # whose time is no guide, as it sets up memory and input
            lately = step - (step - first) / 4
            since, then = next(mark for mark in reversed(self._marks) if mark[0] <= lately)
            self._plan(step, seconds, (seconds - then) / (step - since))
        gap = min(step, self.last_step // _LEAST_CHECKS, (self.decay_start - step) // 2)
        self.next_check = step + max(gap, 1)

    def _plan(self, step: int, seconds: float, step_seconds: float) -> None:
        assert self._train.seconds
        steps_left = round((self._train.seconds - seconds) / step_seconds)
        last_step = min(step + max(steps_left, 0), ENDLESS)
        if abs(last_step - self.last_step) <= _NEGLIGIBLE * last_step:
            return
        while self._marks and decay_start(self._optimizer, last_step) < step:
            last_step += 1  # the whole decay must lie ahead
        has_mattered = step > self._optimizer.warmup_steps
        if has_mattered and self._optimizer.schedule in ("linear", "cosine"):
            self.plans.append((step + 1, last_step))
        else:
            self.plans = [(1, last_step)]
