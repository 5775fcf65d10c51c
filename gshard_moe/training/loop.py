"""The training loop: step, call whatever is due, and stop when asked."""

import contextlib
import logging
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
from etils import epath

from gshard_moe.cluster.processes import on_leader, share_sigterm, sigterm_agreed
from gshard_moe.config import Config
from gshard_moe.config.run import ENDLESS
from gshard_moe.errors import Stopped
from gshard_moe.runs.record import EVENTS
from gshard_moe.runs.resolve import load_run_config, refuse_idle_changes
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.storage.paths import PathName, as_path
from gshard_moe.storage.writes import copy_tree
from gshard_moe.training.callbacks import Callback, Hook, hooks
from gshard_moe.training.trainer import Trainer

log = logging.getLogger(__name__)

_WARMING_STEPS = _TRACED_STEPS = 5


def train(
    config: Config | None,
    workdir: PathName,
    callbacks: Sequence[Callback] = (),
    *,
    mesh: MeshSizes = None,
    init_from: PathName | None = None,
    profile: bool = False,
) -> int:
    """Trains until the budget is spent, resuming any run in `workdir`. Returns the step reached.

    Without a `config`, it takes that of the run in `workdir`, or else that of `init_from`.
    Each callback gets `(step, metrics)` at every logged step, and may return True to save and end
    the run. Ctrl-C or SIGTERM saves, and raises `Stopped`.
    """
    if config is None:
        config = load_run_config(workdir=workdir, init_from=init_from)
    return finish(Trainer(config, workdir, mesh=mesh, init_from=init_from), callbacks, profile)


def finish(trainer: Trainer, callbacks: Sequence[Callback], profile: bool = False) -> int:
    """Trains to the end, and closes the trainer."""
    with trainer:
        late_signal = fit(trainer, callbacks, profile, strict=True)
    if late_signal:  # or a script would go on to its next run
        raise Stopped(late_signal, f"Finished {trainer.path} and stopped.", finished=True)
    return trainer.step


def fit(
    trainer: Trainer, callbacks: Sequence[Callback], profile: bool = False, strict: bool = False
) -> int | None:
    """Returns the number of a signal that came too late to stop the run.

    With `strict`, a run that has already ended is refused any new settings.
    """
    settings, folder, patience = trainer.config.train, trainer.path, trainer.patience()
    if trainer.step >= trainer.last_step or patience.has_run_out:
        ending = f"{folder} has stopped early. A larger train.patience extends it."
        if trainer.step >= trainer.last_step:
            key = "--steps" if settings.budget == "steps" else f"train.{settings.budget}"
            ending = f"{folder} is already at step {trainer.step}. A larger {key} extends it."
        if strict and (record := trainer.record):
            config, sources = trainer.config, trainer.texts.sources
            on_leader(lambda: refuse_idle_changes(record, config, sources, ending))
        log.info("%s", ending)
        return None
    watching = hooks(trainer, patience, callbacks)
    remaining = range(trainer.step + 1, (ENDLESS if settings.time else trainer.last_step) + 1)
    steps: Iterable[int] = profiled(remaining, folder / EVENTS) if profile else remaining

    trainer.compile()  # while a signal may still end the process at once
    with stop_requests() as stop_requested:
        for step in steps:
            trainer.start_step()
            due = [hook for hook in watching if hook.is_due(step)]
            signal = stop_requested()
            if signal and step < trainer.last_step:
                _stop(trainer, signal)
            if due and _call(due, trainer):
                trainer.save()
                break
            if step == trainer.last_step:
                break
        if patience.has_run_out:
            log.info("Stopped early: no better dev score since step %d.", patience.best_step)
        trainer.wait()
        return stop_requested()


def _call(due: Sequence[Hook], trainer: Trainer) -> bool:
    """Whether one of them ends the run. All are called in any case."""
    metrics = trainer.metrics()
    answers = [hook.callback(trainer.step, metrics) for hook in due]
    return any(answers)


def _stop(trainer: Trainer, signal: int) -> None:
    """Saves without validating, as a preempted job has little time."""
    metrics = trainer.metrics()
    if trainer.step % trainer.config.train.log_every == 0:
        trainer.log(metrics)
    trainer.save()
    trainer.wait()
    raise Stopped(signal, f"Saved step {trainer.step} and stopped. The same command resumes.")


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], int | None]]:
    """Turns SIGTERM and Ctrl-C into a step at which all processes stop.

    Call the result at each step. It gives the number of the signal once it is time.
    """
    received: list[int] = []
    shared = jax.distributed.is_initialized()  # then JAX handles SIGTERM, and finds a common step

    if shared:
        share_sigterm()

    handler = signal.getsignal(signal.SIGINT)
    interrupt = handler if callable(handler) else signal.default_int_handler

    def note(number: int, _: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, interrupt)  # a second Ctrl-C does not wait
        if shared:
            os.kill(os.getpid(), signal.SIGTERM)

    def requested() -> int | None:
        due = sigterm_agreed() if shared else received
        return (received[0] if received else signal.SIGTERM) if due else None

    numbers = [signal.SIGINT] if shared else [signal.SIGINT, signal.SIGTERM]
    allowed = threading.current_thread() is threading.main_thread()
    # A handler that C code set shows as None, and could not be put back.
    numbers = [number for number in numbers if allowed and signal.getsignal(number) is not None]
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def profiled(steps: range, folder: epath.Path) -> Iterator[int]:
    """`steps`, of which a few near the start are traced into `folder`."""
    start = min(_WARMING_STEPS, len(steps) - 1)
    end = start + _TRACED_STEPS
    yield from steps[:start]
    log.info("Tracing into %s", folder)
    with tempfile.TemporaryDirectory() as local:  # the profiler may know no buckets
        try:
            with jax.profiler.trace(local):
                yield from steps[start:end]
                jax.block_until_ready(jax.live_arrays())
        finally:  # the run may stop early
            copy_tree(as_path(local), folder)
    yield from steps[end:]
