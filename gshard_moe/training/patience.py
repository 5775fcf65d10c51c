"""Early stopping. Its state is the dev scores in `metrics.jsonl`, so it survives a resume."""

from collections.abc import Iterable, Mapping
from typing import Any

from gshard_moe.runs.ranking import rank


class Patience:
    """A callback that ends a run after `limit` validations in a row without a new best score."""

    def __init__(self, limit: int | None, history: Iterable[Mapping[str, Any]]) -> None:
        self._limit = limit
        self._best = rank({})
        self._misses = 0
        self.best_step = 0
        for line in history:
            self(line["step"], line)

    def __call__(self, step: int, metrics: Mapping[str, Any]) -> bool:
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
