"""Scoring the weights that a run starts from, and warning when training makes them worse."""

import logging

from gshard_moe.cluster.processes import on_leader
from gshard_moe.runs.metrics import read_metrics
from gshard_moe.training.trainer import Metrics, Trainer
from gshard_moe.training.validation import described

log = logging.getLogger(__name__)

_WORST_SHARE, _LEAST_FALL = 0.8, 2.0  # of the first BLEU; and in points, as small scores are noisy
_SETS = {"dev_bleu": "dev set", "parent_dev_bleu": "parent's dev set"}


class Forgetting:
    """A callback. Making it scores step 0, if the run has weights from elsewhere."""

    def __init__(self, trainer: Trainer) -> None:
        lines = on_leader(lambda: read_metrics(trainer.run.path))
        self._first: Metrics = next((line for line in lines if line["step"] == 0), {})
        if trainer.has_inherited and trainer.can_validate and not self._first:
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
