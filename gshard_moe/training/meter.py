"""Following the steps' metrics one step behind, so that the devices never wait for the host."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping

import jax

from gshard_moe.errors import RunError
from gshard_moe.hardware.chips import peak_flops
from gshard_moe.models.sizes import step_flops
from gshard_moe.training.divergence import Diverged
from gshard_moe.training.step import Arrays, TrainStep

log = logging.getLogger(__name__)

_MOST_SKIPPED = 10  # in a row

Watch = Callable[[int, Mapping[str, float]], None]  # gets each step, once its metrics are there


def ideal_seconds(program: TrainStep) -> float | None:
    """A step's products at the devices' peak rate, if that is known."""
    peak = peak_flops(program.mesh.devices.flat[0].device_kind)
    return peak and step_flops(program.config, program.vocab) / peak / program.mesh.size


class Meter:
    def __init__(self, program: TrainStep, watch: Watch = lambda *_: None) -> None:
        self._watch = watch
        self._ideal_seconds = ideal_seconds(program)
        self.skipping = 0  # how many of the latest steps in a row were not finite
        self._skipped = 0
        self._pending: tuple[int, Arrays] | None = None
        self._collected: dict[str, float] = {}
        self._latest: dict[str, float] = {}
        self._tokens = self._steps = 0  # since the last reading
        self._since: float | None = None  # while the clock runs
        self._waited = self._seconds_when_read = 0.0
        self.seconds = 0.0  # in steps, up to the last `settle`

    def start_clock(self) -> None:
        """Call this before each step. The clock runs until `settle` or `read`."""
        if self._since is None:
            self._since = time.perf_counter()

    def timed(self, batches: Iterator[Arrays]) -> Iterator[Arrays]:
        """`batches`, noting the time spent waiting for each."""
        while True:
            start, batch = time.perf_counter(), next(batches, None)
            self._waited += time.perf_counter() - start
            if batch is None:
                return
            yield batch

    def add(self, step: int, metrics: Arrays) -> None:
        before, self._pending = self._pending, (step, metrics)
        self._steps += 1
        if before:
            self._collect(*before)

    def settle(self) -> None:
        """Waits for the newest step."""
        pending, self._pending = self._pending, None
        if pending:
            self._collect(*pending)
        if self._since is not None:
            self.seconds += time.perf_counter() - self._since
            self._since = None

    def read(self) -> dict[str, float]:
        """The newest step's metrics, and the speed since the last reading."""
        if not self._steps:
            return dict(self._latest)
        self.settle()
        values = self._collected
        seconds = self.seconds - self._seconds_when_read
        self._seconds_when_read = self.seconds
        values["tokens_per_second"] = self._tokens / seconds
        values["step_seconds"] = seconds / self._steps
        values["input_wait_fraction"] = self._waited / seconds
        if self._ideal_seconds:
            values["utilisation"] = self._ideal_seconds / values["step_seconds"]
        if self._skipped:
            values["skipped_steps"] = self._skipped
        self._latest = values
        self._tokens = self._steps = 0
        self._waited = 0.0
        return dict(values)

    def _collect(self, step: int, arrays: Arrays) -> None:
        values = {name: float(value) for name, value in jax.device_get(arrays).items()}
        if not values["tokens"]:
            raise RunError(f"The batch of step {step} has no real tokens, so nothing was learnt.")
        self._watch(step, values)
        self._tokens += int(values.pop("tokens"))
        self.skipping = 0 if values.pop("finite") else self.skipping + 1
        self._collected = values
        if self.skipping:
            self._skipped += 1
            log.warning("Step %d was skipped: its loss or gradient is not finite.", step)
        if self.skipping == _MOST_SKIPPED:
            raise Diverged(
                f"Training diverged: {_MOST_SKIPPED} steps in a row were not finite, up to step "
                f"{step}."
            )
