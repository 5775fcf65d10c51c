"""Giving each arm as many steps as take the time of the baseline's."""

import json
import logging
import math
import statistics
from collections.abc import Sequence
from typing import Any

from etils import epath

from gshard_moe.cluster.processes import on_leader
from gshard_moe.config import Config
from gshard_moe.errors import UserError
from gshard_moe.experiments.arms import Arm
from gshard_moe.runs.record import TIMING, Record
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.storage.cache import json_digest
from gshard_moe.storage.writes import write_json
from gshard_moe.training.trainer import Trainer

log = logging.getLogger(__name__)

_TRIAL = ".trial"
_BLOCKS = 6  # of steps in a trial. The first half is not timed, as new routers drop many tokens
_BLOCK_STEPS = 4, 40
_MOST_TRIALS = 5
_TRIAL_SHARE = 0.05  # of the baseline's steps, for all the trials of an arm


def at_equal_time(arms: Sequence[Arm], folder: epath.Path, mesh: MeshSizes) -> list[Arm]:
    """The measurements are kept, so that a sweep resumes with the same numbers of steps."""
    baseline, *others = arms
    timings = on_leader(lambda: _read(folder))
    digests = {arm.name: _digest(baseline, arm) for arm in others}

    def is_timed(arm: Arm) -> bool:
        if arm.name not in timings:
            return False
        is_same = timings[arm.name]["settings"] == digests[arm.name]
        return is_same or bool(Record.find(folder / arm.name, shared=True))

    if missing := [arm for arm in others if not is_timed(arm)]:
        # The baseline is timed again with later arms, as the machine may be another.
        seconds = _step_seconds([baseline, *missing], folder, mesh)
        for arm in missing:
            timings[arm.name] = {
                "step_seconds": seconds[arm.name],
                "baseline_step_seconds": seconds[baseline.name],
                "settings": digests[arm.name],
            }
        on_leader(lambda: write_json(folder / TIMING, timings))

    fitted = [baseline]
    for arm in others:
        share = timings[arm.name]["baseline_step_seconds"] / timings[arm.name]["step_seconds"]
        fitted.append(arm._replace(config=_scaled(arm.config, share)))
        log.info("At equal time, %s gets %d steps", arm.label, fitted[-1].config.train.steps)
    return fitted


def _scaled(config: Config, share: float) -> Config:
    """Scales the steps, so that warm-up and validations come at the baseline's times."""

    def scaled(steps: int) -> int:
        return steps and max(round(steps * share), 1)

    train = config.train
    optimizer = train.optimizer.updated(warmup_steps=scaled(train.optimizer.warmup_steps))
    steps, eval_every = scaled(train.steps), scaled(train.eval_every)
    return config.updated(
        train=train.updated(steps=steps, eval_every=eval_every, optimizer=optimizer)
    )


def _step_seconds(arms: Sequence[Arm], folder: epath.Path, mesh: MeshSizes) -> dict[str, float]:
    """The arms take turns, so that a change in the machine's speed falls on all of them."""
    least, most = _BLOCK_STEPS
    block_steps = _TRIAL_SHARE * arms[0].config.train.steps / _BLOCKS
    trials = min(math.ceil(block_steps / most), _MOST_TRIALS)
    size = min(max(round(block_steps / trials), least), most)
    rounds = [
        {arm.name: _trial(arm, size, folder, mesh) for arm in (arms[::-1] if i % 2 else arms)}
        for i in range(trials)
    ]
    first = arms[0].name
    unit = statistics.median(own[first] for own in rounds)
    return {
        arm.name: unit * statistics.median(own[arm.name] / own[first] for own in rounds)
        for arm in arms
    }


def _trial(arm: Arm, size: int, folder: epath.Path, mesh: MeshSizes) -> float:
    """The seconds of a step in a short run, in blocks of `size` steps, which is thrown away."""
    log.info("Timing a step of %s", arm.label)
    train = arm.config.train
    train = train.updated(steps=max(train.steps, _BLOCKS * size), trackers=())
    config = arm.config.updated(train=train)
    trial, seconds = folder / _TRIAL, []
    on_leader(lambda: trial.rmtree(missing_ok=True))
    with Trainer(config, trial, mesh=mesh) as trainer:
        for _ in range(_BLOCKS):
            for _ in range(size):
                trainer.start_step()
            seconds.append(trainer.metrics()["step_seconds"])
    on_leader(lambda: trial.rmtree())
    return on_leader(lambda: statistics.median(seconds[_BLOCKS // 2 :]))


def _digest(*arms: Arm) -> str:
    return json_digest([arm.config.model_dump(mode="json") for arm in arms])


def _read(folder: epath.Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / TIMING).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise UserError(
            f"{folder / TIMING} is damaged. Restore it, or use another --workdir."
        ) from None
