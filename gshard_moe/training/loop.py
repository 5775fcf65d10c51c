"""The training loop: resume, step, log, validate, save."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np

from gshard_moe.cluster.processes import is_leader, on_all, on_leader, require_same
from gshard_moe.config import Config
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import Stopped
from gshard_moe.models import VocabSizes
from gshard_moe.runs.checkpoints import CheckpointWriter
from gshard_moe.runs.files import reporting_write_errors
from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.lock import exclusive
from gshard_moe.runs.metrics import MetricsLog
from gshard_moe.runs.trained import TrainedModel
from gshard_moe.sharding.collectives import count_collectives
from gshard_moe.sharding.mesh import format_mesh
from gshard_moe.sharding.placement import Placement
from gshard_moe.training.feed import feed
from gshard_moe.training.inputs import prepare_inputs
from gshard_moe.training.meter import Meter
from gshard_moe.training.precision import settled
from gshard_moe.training.step import Arrays, State, TrainStep
from gshard_moe.training.stopping import stop_requests
from gshard_moe.training.validation import Validation

log = logging.getLogger(__name__)

_WARMING_STEPS = _PROFILED_STEPS = 5

Progress = Callable[[int, Mapping[str, float]], None]


def train(
    config: Config,
    run: RunFolder,
    mesh: Mapping[str, int] | str | None = None,
    progress: Progress = lambda step, metrics: None,
    profile: bool = False,
    vocabulary: Vocabulary | None = None,
) -> int | None:
    """Trains up to `config.train.steps`, from the newest sound checkpoint in `run`.

    A new run takes `vocabulary`, if it is given, in place of making one. Returns the number of a
    signal that came too late to stop it.
    """
    devices = Placement.on_devices(config.model, config.sharding, mesh).mesh
    settings = config.train
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(reporting_write_errors(run.path))
        check_lock = cleanup.enter_context(exclusive(run.path))
        require_same("mesh", dict(devices.shape))
        config = settled(config, run)
        on_leader(lambda: run.check(config))
        sizes, vocabulary, rows, dev = prepare_inputs(config, run, vocabulary)
        program = TrainStep(config, VocabSizes(*vocabulary.sizes), devices)
        _describe(program)

        checkpoints = CheckpointWriter(run.checkpoints, settings.keep_checkpoints)
        cleanup.callback(checkpoints.close)
        done, found = checkpoints.resume(vocabulary.digest, **program.state_shapes._asdict())
        if done >= settings.steps:
            log.info("%s is already at step %d. A larger --steps extends it.", run.path, done)
            return None
        state = State(**found) if done else program.initial_state(found.get("weights"))
        update = program.compile()
        validation = dev and Validation(dev, TrainedModel(config, vocabulary, sizes, devices))
        if is_leader():
            run.record_start(
                config,
                vocabulary.files(),
                sizes,
                mesh=dict(devices.shape),
                kernels=program.kernels(),
                processes=jax.process_count(),
                collectives=count_collectives(update.as_text() or ""),
            )
            metrics_log = cleanup.enter_context(contextlib.closing(MetricsLog(run.path, done)))
        on_all()
        if done:
            log.info("Resuming from step %d", done)

        meter, stop_requested = Meter(program), cleanup.enter_context(stop_requests())
        batches = meter.timed(feed(rows, program, done + 1, settings.steps))
        if profile:
            batches = _profiled(batches, settings.steps - done, run)
        for step, batch in enumerate(batches, done + 1):
            state, metrics = update(state, batch, np.int32(step))
            meter.add(step, metrics)
            last, stop = step == settings.steps, stop_requested()
            validates = validation and (last or step % settings.eval_every == 0)
            saves = validates or step % settings.checkpoint_every == 0
            logs = last or validates or step % settings.log_every == 0
            if not (logs or saves or stop):
                continue
            values = meter.read()
            checkpoints.raise_failure()
            if is_leader():
                check_lock()
                if logs:
                    metrics_log.write(step, values)
                    progress(step, values)
            # Weights that give no finite loss must not push out better checkpoints.
            if last or stop or (saves and not meter.skipping):
                if is_leader():
                    metrics_log.flush()
                checkpoints.save(step, vocabulary.digest, **state._asdict())
                if last or stop:
                    checkpoints.wait()
                if stop and not last:
                    raise Stopped(stop, f"Saved step {step} and stopped. The same command resumes.")
                if validation and validates:
                    checkpoints.add_scores(step, scores := validation(state.weights))
                    if is_leader():
                        metrics_log.write(step, scores)
                        progress(step, scores)
            meter.restart()
        return stop_requested()


def _profiled(batches: Iterator[Arrays], count: int, run: RunFolder) -> Iterator[Arrays]:
    yield from itertools.islice(batches, min(_WARMING_STEPS, count - 1))
    log.info("Tracing into %s", run.path / "tensorboard")
    with jax.profiler.trace(run.path / "tensorboard"):
        yield from itertools.islice(batches, _PROFILED_STEPS)
        jax.block_until_ready(jax.live_arrays())
    yield from batches


def _describe(program: TrainStep) -> None:
    mesh = program.mesh
    kind = mesh.devices.flat[0].device_kind
    layout = program.config.sharding.layout
    log.info("Mesh: %s (%d x %s), layout %s", format_mesh(mesh.shape), mesh.size, kind, layout)
    experts = program.config.model.num_experts
    log.info(
        "Model: %s parameters, %s",
        f"{program.parameters:,}",
        f"{experts} experts" if experts > 1 else "dense",
    )
    picked = (f"{operation} {form}" for operation, form in program.kernels().items())
    log.info("Kernels: %s", ", ".join(picked))
    for text in program.warnings():
        log.warning("%s", text)
