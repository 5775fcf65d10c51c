"""The training loop: resume, step, log, validate, save."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping

import jax
import numpy as np

from gshard_moe.config import Config
from gshard_moe.models import VocabSizes
from gshard_moe.runs.checkpoints import CheckpointWriter
from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.metrics import MetricsLog
from gshard_moe.sharding import make_mesh
from gshard_moe.sharding.collectives import count_collectives
from gshard_moe.sharding.mesh import format_mesh
from gshard_moe.training.feed import feed
from gshard_moe.training.inputs import prepare_inputs
from gshard_moe.training.step import Arrays, State, TrainStep
from gshard_moe.training.validation import Validation

log = logging.getLogger(__name__)

Progress = Callable[[int, Mapping[str, float]], None]


def train(
    config: Config,
    run: RunFolder,
    mesh: Mapping[str, int] | str | None = None,
    progress: Progress = lambda step, metrics: None,
) -> None:
    """Trains up to `config.train.steps`, from the newest checkpoint in `run` if it has one."""
    devices = make_mesh(mesh, num_experts=config.model.num_experts)
    run.check(config)
    settings = config.train
    with contextlib.ExitStack() as cleanup:
        checkpoints = CheckpointWriter(run.checkpoints, settings.keep_checkpoints)
        cleanup.callback(checkpoints.close)
        done = max(checkpoints.steps(), default=0)
        if done >= settings.steps:
            log.info("%s is already at step %d. A larger --steps extends it.", run.path, done)
            return

        sizes, vocabulary, rows, dev = prepare_inputs(config, run)
        program = TrainStep(config, VocabSizes(*vocabulary.sizes), devices)
        _describe(program)
        validation = dev and Validation(dev, vocabulary, {d.source for d in sizes}, program)
        if done:
            log.info("Resuming from step %d", done)
            shapes = program.state_shapes._asdict()
            state = State(**checkpoints.restore(done, vocabulary.digest, **shapes))
        else:
            state = program.initial_state()
        update = program.compile()
        run.record_start(
            config,
            vocabulary.files(),
            sizes,
            mesh=dict(devices.shape),
            processes=jax.process_count(),
            collectives=count_collectives(update.as_text() or ""),
        )
        metrics_log = cleanup.enter_context(contextlib.closing(MetricsLog(run.path, done)))

        meter = _Meter()
        for step, batch in enumerate(feed(rows, program, done + 1, settings.steps), done + 1):
            state, metrics = update(state, batch, np.int32(step))
            meter.add(metrics)
            last = step == settings.steps
            validates = validation and (last or step % settings.eval_every == 0)
            saves = last or validates or step % settings.checkpoint_every == 0
            logs = last or validates or step % settings.log_every == 0
            if not (logs or saves):
                continue
            values = meter.read()
            scores = validation(state.weights) if validation and validates else {}
            if logs:
                metrics_log.write(step, values | scores)
                progress(step, values | scores)
            if saves:
                checkpoints.save(step, vocabulary.digest, scores, **state._asdict())
            meter.restart()


class _Meter:
    """Follows the steps' metrics one step behind, so the devices never wait for the host."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._pending: Arrays | None = None
        self._tokens = 0
        self._since = time.perf_counter()

    def add(self, metrics: Arrays) -> None:
        self._collect()
        self._pending = metrics

    def read(self) -> dict[str, float]:
        """The newest step's metrics, and the speed since `restart`."""
        values = self._collect()
        return values | {"tokens_per_second": self._tokens / (time.perf_counter() - self._since)}

    def _collect(self) -> dict[str, float]:
        values = {name: float(value) for name, value in jax.device_get(self._pending or {}).items()}
        self._tokens += int(values.pop("tokens", 0))
        self._pending = None
        return values


def _describe(program: TrainStep) -> None:
    mesh, data = program.mesh, program.config.data
    kind = mesh.devices.flat[0].device_kind
    log.info("Mesh: %s (%d x %s)", format_mesh(mesh.shape), mesh.size, kind)
    experts = program.config.model.num_experts
    log.info(
        "Model: %s parameters, %s",
        f"{program.parameters:,}",
        f"{experts} experts" if experts > 1 else "dense",
    )
    if program.row_AB.size > data.batch_rows:
        log.warning(
            "A batch of %d rows is padded to %d, to give each device whole routing groups. "
            "More data.batch_rows or a smaller model.routing.group_size would avoid that.",
            data.batch_rows,
            program.row_AB.size,
        )
