"""A run that is open for training: its state, and the things that a loop can do with it."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from gshard_moe.cluster.processes import is_leader, on_all, on_leader, require_same
from gshard_moe.config import Config
from gshard_moe.config.paths import PathName
from gshard_moe.config.run import require_config
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import UserError
from gshard_moe.models import VocabSizes
from gshard_moe.runs.checkpoints import CheckpointWriter
from gshard_moe.runs.files import reporting_write_errors
from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.lock import exclusive
from gshard_moe.runs.metrics import MetricsLog
from gshard_moe.runs.trained import TrainedModel
from gshard_moe.sharding.collectives import count_collectives
from gshard_moe.sharding.mesh import MeshSizes, format_mesh
from gshard_moe.sharding.placement import Placement
from gshard_moe.training.feed import feed
from gshard_moe.training.fine_tuning import start_from
from gshard_moe.training.inputs import prepare_inputs
from gshard_moe.training.languages import with_languages_of
from gshard_moe.training.meter import Meter
from gshard_moe.training.objective import OBJECTIVES
from gshard_moe.training.precision import settled
from gshard_moe.training.step import Arrays, State, TrainStep
from gshard_moe.training.validation import Validation

log = logging.getLogger(__name__)

Metrics = dict[str, float]


class _Running(NamedTuple):
    update: jax.stages.Compiled
    batches: Iterator[Arrays]
    meter: Meter
    metrics_log: MetricsLog | None  # only the leader has one


class Trainer:
    """Opens `workdir` at its newest sound checkpoint, for a training loop of your own.

    Use it in a `with` block, which holds the folder's lock and waits for the last save. In a run
    of several processes, each makes the same calls.

    `mesh` and `init_from` are as the flags of `train`. A new run takes `vocabulary`, if it is
    given, in place of making one.
    """

    def __init__(
        self,
        config: Config,
        workdir: PathName,
        *,
        mesh: MeshSizes = None,
        init_from: PathName | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        require_config(config)
        self.run = run = RunFolder(workdir)
        options = config.train.objective_options
        objective = OBJECTIVES.call(config.train.objective, config.train, options=options)
        if init_from:
            config = start_from(RunFolder(init_from), config, run, mesh)
        devices = Placement.on_devices(config.model, config.sharding, mesh).mesh
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(reporting_write_errors(run.path))
            self._check_lock = cleanup.enter_context(exclusive(run.path))
            require_same("mesh", dict(devices.shape))
            config = with_languages_of(settled(config, run), run)
            on_leader(lambda: run.check(config))
            self._inputs = inputs = prepare_inputs(config, run, vocabulary)
            self.config = config = inputs.config
            sizes = VocabSizes(*inputs.vocabulary.sizes)
            self._program = TrainStep(config, sizes, devices, objective)
            self._frozen = objective.load_frozen(inputs.vocabulary, devices)
            _describe(self._program)

            self._checkpoints = CheckpointWriter(run.checkpoints, config.train.keep_checkpoints)
            cleanup.callback(self._checkpoints.close)
            self.step, self.state = self._resume()
            self._saved_step = self.step
            self._cleanup = cleanup.pop_all()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._closed = True
        self._cleanup.__exit__(*error)

    def close(self) -> None:
        """Waits for the last save and frees the folder, as the end of a `with` block does."""
        self.__exit__(None, None, None)

    def compile(self) -> None:
        """Compiles the step and records the start of the run. The first step would do so too."""
        self._running()

    def train_step(self) -> Metrics:
        """Trains on the next batch, and returns that step's metrics."""
        self.start_step()
        return self.metrics()

    def start_step(self) -> None:
        """As `train_step`, but returns while the devices work. `metrics` waits for them."""
        if self.step >= self.config.train.steps:
            raise UserError(f"The run is at its last step, {self.step}. Raise train.steps.")
        update, batches, meter, _ = self._running()
        meter.start_clock()
        step = np.int32(self.step + 1)
        self.state, arrays = update(self.state, next(batches), step, self._frozen)
        self.step += 1
        meter.add(self.step, arrays)

    def metrics(self) -> Metrics:
        """The newest step's loss and other metrics, and the speed since they were last read."""
        metrics = self._running().meter.read()
        self._checkpoints.raise_failure()
        return metrics

    def log(self, metrics: Mapping[str, float]) -> None:
        """Adds values to this step's line in `metrics.jsonl`, and to TensorBoard."""
        if metrics_log := self._running().metrics_log:
            self._check_lock()
            metrics_log.write(self.step, {name: float(value) for name, value in metrics.items()})

    def save(self) -> None:
        """Writes a checkpoint of this step in the background, unless there is one."""
        if self.step == self._saved_step:
            return
        if metrics_log := self._running().metrics_log:
            self._check_lock()
            metrics_log.flush()
        self._checkpoints.save(self.step, self._inputs.vocabulary.digest, **self.state._asdict())
        self._saved_step = self.step

    def wait(self) -> None:
        """Returns once the newest checkpoint is written."""
        self._checkpoints.wait()

    def validate(self) -> Metrics:
        """Scores the dev set. If this step is saved, its checkpoint competes to be `best`."""
        scores = self._validation(self.state.weights)
        if self.step and self.step == self._saved_step:
            self._checkpoints.add_scores(self.step, scores)
        return scores

    @property
    def can_validate(self) -> bool:
        return self._inputs.dev is not None

    @property
    def is_skipping(self) -> bool:
        """Whether the newest step whose metrics were read was skipped for not being finite."""
        return self._running().meter.skipping > 0

    @functools.cached_property
    def _validation(self) -> Validation:
        _, sizes, vocabulary, _, dev = self._inputs
        if dev is None:
            raise UserError(
                "There is nothing to validate on. Set data.dev, and train.eval_every to a number "
                "from 1 to train.steps."
            )
        mesh, graph = self._program.mesh, self._program.graph
        model = TrainedModel(self.config, vocabulary, sizes, mesh, graph, self.state.weights)
        return Validation(dev, model)

    def _resume(self) -> tuple[int, State]:
        shapes = self._program.state_shapes._asdict()
        step, found = self._checkpoints.resume(self._inputs.vocabulary.digest, **shapes)
        if step:
            return step, State(**found)
        return 0, self._program.initial_state(found.get("weights"))

    def _running(self) -> _Running:
        if self._closed:
            raise UserError("This Trainer is closed. Call it inside its `with` block.")
        return self._started

    @functools.cached_property
    def _started(self) -> _Running:
        """Left until it is needed, so that opening a finished run writes nothing."""
        program, inputs = self._program, self._inputs
        update = program.compile(self._frozen)
        metrics_log = None
        if is_leader():
            self.run.record_start(
                self.config,
                inputs.vocabulary.files(),
                inputs.sizes,
                mesh=dict(program.mesh.shape),
                kernels=program.kernels(),
                processes=jax.process_count(),
                collectives=count_collectives(update.as_text() or ""),
            )
            metrics_log = MetricsLog(self.run.path, self.step)
            self._cleanup.callback(metrics_log.close)
        on_all()
        if self.step:
            log.info("Resuming from step %d", self.step)
        meter = Meter(program)
        batches = feed(inputs.rows, program, self.step + 1, self.config.train.steps)
        return _Running(update, meter.timed(batches), meter, metrics_log)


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
