"""What watches a run: logging, checkpoints, validation, early stopping, and a user's callbacks.

A callback takes the step and its metrics. Later callbacks see what it adds to the metrics, and
it returns True to end the run.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gshard_moe.cluster.processes import on_all
from gshard_moe.training.forgetting import Forgetting
from gshard_moe.training.patience import Patience
from gshard_moe.training.trainer import Metrics, Trainer

Callback = Callable[[int, Metrics], object]


class Hook(NamedTuple):
    """A callback, and the steps at which it is called."""

    is_due: Callable[[int], bool]
    callback: Callback


def hooks(trainer: Trainer, patience: Patience, callbacks: Iterable[Callback]) -> list[Hook]:
    """In the order of their calls. The save comes first, so that failed scoring loses nothing."""
    settings = trainer.config.train

    def is_last(step: int) -> bool:
        return step == settings.steps

    def validates(step: int) -> bool:
        return trainer.can_validate and (is_last(step) or step % settings.eval_every == 0)

    def saves(step: int) -> bool:
        return is_last(step) or validates(step) or step % settings.checkpoint_every == 0

    def logs(step: int) -> bool:
        return is_last(step) or validates(step) or step % settings.log_every == 0

    def is_worth_keeping(step: int) -> bool:
        """Weights that give no finite loss must not push out better checkpoints."""
        return is_last(step) or not trainer.is_skipping

    def write_metrics(step: int, metrics: Metrics) -> None:
        trainer.log(metrics)

    def save(step: int, metrics: Metrics) -> None:
        if is_worth_keeping(step):
            trainer.save()

    def validate(step: int, metrics: Metrics) -> None:
        if is_worth_keeping(step):
            scores = trainer.validate()
            trainer.log(scores)
            metrics.update(scores)

    return [
        Hook(logs, write_metrics),
        Hook(saves, save),
        Hook(validates, validate),
        Hook(validates, Forgetting(trainer)),
        Hook(validates, patience),
        Hook(logs, _agreed(callbacks)),
    ]


def _agreed(callbacks: Iterable[Callback] | Callback) -> Callback:
    """A user's callbacks as one, whose True or error in any process reaches all processes."""
    listed = [callbacks] if callable(callbacks) else list(callbacks)

    def call_all(step: int, metrics: Metrics) -> bool:
        answers = [callback(step, metrics) for callback in listed]
        return any(map(_is_true, answers))

    return lambda step, metrics: on_all(lambda: call_all(step, metrics), any)


def _is_true(answer: object) -> bool:
    """Not just truthy, as is the count that `lambda step, metrics: file.write(...)` returns."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
    return is_boolean and bool(answer)
