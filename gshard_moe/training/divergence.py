"""Telling from the loss whether a run is sound, has a spike, or has diverged."""

import collections
import math
import statistics
from collections.abc import Mapping
from typing import Any

from gshard_moe.errors import RunError

_SMOOTHED = 20  # steps, whose median is the loss without its noise
_LASTING = 50  # steps above the ceiling, among twice as many
_FAR, _LASTING_FAR = 10, 20  # times the ceiling, and for that many steps in a row


class Diverged(RunError):
    """Says what happened. The trainer adds how to go on."""


def ceiling(level: float, vocab_size: int) -> float:
    """A loss that is worse than guessing, where ordinary spikes do not stay."""
    return max(level, 0) + max(abs(level), math.log(vocab_size))


class LossMonitor:
    """Follows the loss. `level` is the lowest that it has been, apart from noise.

    A step's loss is that of the weights before its update, so a checkpoint is judged by the step
    after it. `last_sound` is the newest checkpoint that passed.
    """

    def __init__(self, vocab_size: int, checkpoint: int | None, doubt: Mapping[str, Any]) -> None:
        """`doubt` was stored with `checkpoint`. Without any, the level is found afresh, as new
        data or a new objective may have moved it.
        """
        self.level: float = doubt.get("level", math.inf)
        self.last_sound: int | None = doubt.get("last_sound", checkpoint)
        self.latest = math.nan
        self._vocab_size = vocab_size
        self._saved = checkpoint
        self._losses: collections.deque[float] = collections.deque(maxlen=2 * _LASTING)

    def add(self, step: int, loss: float) -> None:
        """`loss` is NaN for a step that was skipped."""
        self.latest = loss
        if math.isnan(loss):
            return
        self._losses.append(loss)
        self.level = min(self.level, statistics.median(list(self._losses)[-_SMOOTHED:]))
        if self._is_usual(loss) and self._saved == step - 1:
            self.last_sound = self._saved
        if self._has_blown_up():
            raise Diverged(
                f"Training diverged: the loss rose from {self.level:.3g} and stayed high, at "
                f"{loss:.3g} in step {step}."
            )

    def note_saved(self, step: int) -> None:
        self._saved = step

    @property
    def has_worsened(self) -> bool:
        return bool(self._losses) and not self._is_usual(self.latest)

    @property
    def doubt(self) -> dict[str, Any]:
        """What is in doubt about the present weights. A first loss says nothing of new settings."""
        if len(self._losses) > 1 and not self.has_worsened:
            return {}
        level = {"level": self.level} if math.isfinite(self.level) else {}
        return {"last_sound": self.last_sound, **level}

    def _is_usual(self, loss: float) -> bool:
        return loss <= self.level + (abs(self.level) + 1) / 4

    def _has_blown_up(self) -> bool:
        limit = ceiling(self.level, self._vocab_size)
        high = sum(loss > limit for loss in self._losses)
        far = sum(loss > _FAR * limit for loss in list(self._losses)[-_LASTING_FAR:])
        return high >= _LASTING or far == _LASTING_FAR
