"""Which checkpoint is the best, by the dev scores that are stored with each."""

import collections
import logging
import math
from collections.abc import Hashable, Mapping
from typing import Any

log = logging.getLogger(__name__)

Scores = Mapping[str, Any]


def rank(scores: Scores) -> tuple[float, float]:
    """Larger is better: dev BLEU decides, and then dev loss. A missing score is the worst."""
    bleu, loss = scores.get("dev_bleu"), scores.get("dev_loss")
    if loss is None or math.isnan(loss):
        loss = math.inf
    return bleu or 0, -loss


def is_readable(scores: object) -> bool:
    if not isinstance(scores, dict) or not isinstance(scores.get("measured", {}), dict):
        return False
    return all(isinstance(scores.get(name, 0), int | float) for name in ("dev_bleu", "dev_loss"))


def best_of_each_set(scores: Mapping[int, Scores]) -> list[int]:
    return [_best(steps, scores) for steps in _by_dev_set(scores).values()]


def best_step(scores: Mapping[int, Scores]) -> int:
    """Among those that were scored as the newest was."""
    steps = _by_dev_set(scores)[_dev_set(scores[max(scores)])]
    if others := sorted(scores.keys() - steps):
        log.warning(
            "The best is chosen without step %s: scored on another dev set or with other "
            "decoding settings. `eval --split=dev --step=all` compares all.",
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
    """Scores of the first release say no more than their directions."""
    directions = tuple(sorted(name for name in scores if name.startswith("dev_bleu/")))
    return str(scores.get("measured", {}).get("digest")), directions
