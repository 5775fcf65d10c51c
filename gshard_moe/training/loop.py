"""The training loop: step, call whatever is due, and stop when asked."""

import logging
from collections.abc import Iterable, Sequence

from gshard_moe.cluster.processes import on_leader
from gshard_moe.config import Config
from gshard_moe.config.paths import PathName
from gshard_moe.errors import Stopped
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.training.callbacks import Callback, Hook, hooks
from gshard_moe.training.changes import refuse_idle_changes
from gshard_moe.training.patience import Patience
from gshard_moe.training.profiling import profiled
from gshard_moe.training.stopping import stop_requests
from gshard_moe.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(
    config: Config,
    workdir: PathName,
    callbacks: Sequence[Callback] = (),
    *,
    mesh: MeshSizes = None,
    init_from: PathName | None = None,
    profile: bool = False,
) -> int:
    """Trains up to `config.train.steps`, resuming any run in `workdir`. Returns the step reached.

    Each callback gets `(step, metrics)` at every logged step, and may return True to save and end
    the run. Ctrl-C or SIGTERM saves, and raises `Stopped`.
    """
    with Trainer(config, workdir, mesh=mesh, init_from=init_from) as trainer:
        late_signal = fit(trainer, callbacks, profile, strict=True)
    if late_signal:  # or a script would go on to its next run
        raise Stopped(late_signal, f"Finished {trainer.run.path} and stopped.", finished=True)
    return trainer.step


def fit(
    trainer: Trainer, callbacks: Sequence[Callback], profile: bool = False, strict: bool = False
) -> int | None:
    """Returns the number of a signal that came too late to stop the run.

    With `strict`, a run that has already ended is refused any new settings.
    """
    settings, folder = trainer.config.train, trainer.run.path
    history = on_leader(trainer.dev_history) if settings.patience else []
    patience = Patience(settings.patience, history)
    if trainer.step >= settings.steps or patience.has_run_out:
        ending = f"{folder} has stopped early. A larger train.patience extends it."
        if trainer.step >= settings.steps:
            ending = f"{folder} is already at step {trainer.step}. A larger --steps extends it."
        if strict:
            config, sources = trainer.config, trainer.sources
            on_leader(lambda: refuse_idle_changes(trainer.run, config, sources, ending))
        log.info("%s", ending)
        return None
    watching = hooks(trainer, patience, callbacks)
    remaining = range(trainer.step + 1, settings.steps + 1)
    steps: Iterable[int] = profiled(remaining, folder / "tensorboard") if profile else remaining

    trainer.compile()  # while a signal may still end the process at once
    with stop_requests() as stop_requested:
        for step in steps:
            trainer.start_step()
            due = [hook for hook in watching if hook.is_due(step)]
            signal = stop_requested()
            if signal and step < settings.steps:
                _stop(trainer, signal)
            if due and _call(due, trainer):
                trainer.save()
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
