"""What watches a run: logging, checkpoints, validation, early stopping, and a user's callbacks.

A callback takes the step and its metrics. Later callbacks see what it adds to the metrics, and
it returns True to end the run.
"""

import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gshard_moe.cluster.processes import on_all, on_leader
from gshard_moe.runs.ranking import Patience
from gshard_moe.runs.record import read_metrics
from gshard_moe.training.trainer import Metrics, Trainer
from gshard_moe.training.validation import described

log = logging.getLogger(__name__)

_WORST_SHARE, _LEAST_FALL = 0.8, 2.0  # of the first BLEU; and in points, as small scores are noisy
_SETS = {"dev_bleu": "dev set", "parent_dev_bleu": "parent's dev set"}

Callback = Callable[[int, Metrics], object]


class Hook(NamedTuple):
    """A callback, and the steps at which it is called."""

    is_due: Callable[[int], bool]
    callback: Callback


def hooks(trainer: Trainer, patience: Patience, callbacks: Iterable[Callback]) -> list[Hook]:
    """The hooks in order. The save comes first, so that failed scoring loses nothing."""
    settings = trainer.config.train

    def is_last(step: int) -> bool:
        return step == trainer.last_step

    def validates(step: int) -> bool:
        return bool(trainer.texts.scored) and (is_last(step) or step % settings.eval_every == 0)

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


class Forgetting:
    """Warns when training makes inherited weights worse. Making it scores step 0."""

    def __init__(self, trainer: Trainer) -> None:
        lines = on_leader(lambda: read_metrics(trainer.path))
        self._first: Metrics = next((line for line in lines if line["step"] == 0), {})
        if trainer.has_inherited and trainer.texts.scored and not self._first:
            self._first = trainer.validate()
            trainer.log(self._first)
            log.info("step 0  %s", described(self._first))

    def __call__(self, step: int, metrics: Metrics) -> None:
        for key, name in _SETS.items():
            first, now = self._first.get(key), metrics.get(key)
            if first and now is not None and now < min(_WORST_SHARE * first, first - _LEAST_FALL):
                log.warning(
                    "BLEU on the %s has fallen from %.1f to %.1f. To forget less, lower "
                    "train.optimizer.learning_rate, or add some of the old text to data.train.",
                    *(name, first, now),
                )


def _agreed(callbacks: Iterable[Callback] | Callback) -> Callback:
    """A user's callbacks as one, whose True or error in any process reaches all processes."""
    listed = [callbacks] if callable(callbacks) else list(callbacks)

    def call_all(step: int, metrics: Metrics) -> bool:
        answers = [callback(step, metrics) for callback in listed]
        return any(map(_is_true, answers))

    return lambda step, metrics: on_all(lambda: call_all(step, metrics), any)


def _is_true(answer: object) -> bool:
    """Whether the answer is True, and not just truthy like the count that `file.write` returns."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
    return is_boolean and bool(answer)
