"""Showing how work goes: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import datetime
import logging
import signal
import sys
import time
from collections.abc import Iterator, Mapping

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from gshard_moe.errors import Stopped

log = logging.getLogger(__name__)


class TrainingProgress:
    """A callback. It follows several runs in turn, as in a sweep."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._first: tuple[int, float] | None = None  # the step that the ETA counts from, and when
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            expand=True,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=steps)

    def restart(self, steps: int) -> None:
        self._steps, self._first = steps, None
        self._bar.update(self._task, total=steps)

    def __call__(self, step: int, metrics: Mapping[str, float]) -> None:
        if not log.isEnabledFor(logging.INFO):  # as in all processes but the leader
            return
        self._steps = int(metrics.get("last_step", self._steps))
        line = self._describe(step, metrics)
        if sys.stderr.isatty() or self._bar.live.is_started:
            self._bar.start()
            self._bar.update(self._task, total=self._steps, completed=step, description=line)
        else:
            log.info("%s", line)
        if "dev_loss" in metrics:
            from gshard_moe.training.validation import described  # which loads JAX

            log.info("step %d  %s", step, described(metrics))
        if step == self._steps:
            self.close()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _describe(self, step: int, metrics: Mapping[str, float]) -> str:
        parts = [
            f"step {step}/{self._steps}",
            f"loss {metrics['loss']:.3f}",
            f"lr {metrics['learning_rate']:.3g}",
            f"{metrics['tokens_per_second']:,.0f} tokens/s",
            f"dropped {metrics['dropped_fraction']:.1%}",
        ]
        if "utilisation" in metrics:
            parts.append(f"utilisation {metrics['utilisation']:.0%}")
        self._first = self._first or (step, time.monotonic())
        first_step, since = self._first
        if step > first_step:
            step_seconds = (time.monotonic() - since) / (step - first_step)
            left = datetime.timedelta(seconds=round(step_seconds * (self._steps - step)))
            parts.append(f"ETA {left}")
        return "  ".join(parts)


def showing_progress(steps: int) -> contextlib.closing[TrainingProgress]:
    return contextlib.closing(TrainingProgress(steps))


@contextlib.contextmanager
def showing_training(steps: int) -> Iterator[TrainingProgress]:
    """Shows one run's progress. A SIGTERM after its end is ignored, or it would be restarted."""
    with showing_progress(steps) as progress:
        try:
            yield progress
        except Stopped as stop:
            if not stop.finished or stop.signal == signal.SIGINT:
                raise
