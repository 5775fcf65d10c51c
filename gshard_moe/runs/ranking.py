"""Which checkpoint is the best, by its dev scores, and when to stop for want of a better one."""

import collections
import logging
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

log = logging.getLogger(__name__)

Scores = Mapping[str, Any]


def rank(scores: Scores) -> tuple[float, float]:
    """Larger is better: `eval.best` decides, and then dev loss. A missing score is the worst."""
    first = scores.get("dev_criterion", scores.get("dev_bleu"))
    return _known(first, -math.inf), -_known(scores.get("dev_loss"), math.inf)


def _known(score: float | None, worst: float) -> float:
    return worst if score is None or math.isnan(score) else score


def is_readable(scores: object) -> bool:
    if not isinstance(scores, dict) or not isinstance(scores.get("measured", {}), dict):
        return False
    ranked = "dev_criterion", "dev_bleu", "dev_loss"
    return all(isinstance(scores.get(name, 0), int | float) for name in ranked)


def best_of_each_set(scores: Mapping[int, Scores]) -> list[int]:
    return [_best(steps, scores) for steps in _by_dev_set(scores).values()]


def best_step(scores: Mapping[int, Scores]) -> int:
    """The best step among those that were scored in the same way as the newest."""
    steps = _by_dev_set(scores)[_dev_set(scores[max(scores)])]
    if others := sorted(scores.keys() - steps):
        log.warning(
            "The best is chosen without step %s: scored on another dev set or with other "
            "settings. `eval --split=dev --step=all` compares all.",
            ", ".join(map(str, others)),
        )
    return _best(steps, scores)


def _best(steps: list[int], scores: Mapping[int, Scores]) -> int:
    return max(steps, key=lambda step: rank(scores[step]))


def _by_dev_set(scores: Mapping[int, Scores]) -> dict[Hashable, list[int]]:
    groups = collections.defaultdict(list)
    for step, own in scores.items():
        groups[_dev_set(own)].append(step)
    return groups


def _dev_set(scores: Scores) -> Hashable:
    return str(scores["measured"].get("digest"))


class Patience:
    """Early stopping: a callback that ends a run after `limit` validations without a new best.

    Its state is the dev scores that are logged, so it survives a resume.
    """

    def __init__(self, limit: int | None, logged: Iterable[Scores] = ()) -> None:
        self._limit = limit
        self._best = rank({})
        self._misses = 0
        self.best_step = 0
        for line in logged:
            self(line["step"], line)

    def __call__(self, step: int, metrics: Scores) -> bool:
        if "dev_loss" not in metrics:
            return False
        if rank(metrics) > self._best:
            self._best = rank(metrics)
            self._misses = 0
            self.best_step = step
        else:
            self._misses += 1
        return self.has_run_out

    @property
    def has_run_out(self) -> bool:
        return self._limit is not None and self._misses >= self._limit
