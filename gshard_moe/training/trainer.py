"""A run that is open for training: its state, and the things that a loop can do with it."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from gshard_moe.cluster.gpus import idle_hardware
from gshard_moe.cluster.processes import is_leader, on_all, on_leader, require_same
from gshard_moe.config import Config
from gshard_moe.config.paths import PathName
from gshard_moe.config.run import require_config
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import UserError
from gshard_moe.models import VocabSizes
from gshard_moe.runs.files import reporting_write_errors
from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.lock import exclusive
from gshard_moe.runs.metrics import MetricsLog, read_metrics
from gshard_moe.runs.trained import TrainedModel
from gshard_moe.sharding.collectives import count_collectives
from gshard_moe.sharding.mesh import MeshSizes, format_mesh
from gshard_moe.sharding.placement import Placement
from gshard_moe.training.changes import warn_of_changed_text
from gshard_moe.training.feed import feed
from gshard_moe.training.fine_tuning import start_from
from gshard_moe.training.footprint import require_room
from gshard_moe.training.inheritance import resumed
from gshard_moe.training.inputs import find_inputs, prepare_inputs
from gshard_moe.training.keeper import Keeper
from gshard_moe.training.languages import with_languages_of
from gshard_moe.training.meter import Meter
from gshard_moe.training.objective import OBJECTIVES
from gshard_moe.training.precision import settled
from gshard_moe.training.soundness import Diverged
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
        elif on_leader(run.is_fine_tuned):
            config = resumed(config, run)
        devices = Placement.on_devices(config.model, config.sharding, mesh).mesh
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(reporting_write_errors(run.path))
            self._check_lock = cleanup.enter_context(exclusive(run.path))
            require_same("mesh", dict(devices.shape))
            config = with_languages_of(settled(config, run), run)
            on_leader(lambda: run.check(config))
            config, vocabulary, texts = find_inputs(config, run, vocabulary)
            self.config = config
            self._program = TrainStep(config, VocabSizes(*vocabulary.sizes), devices, objective)
            on_all(lambda: require_room(self._program))
            self._inputs = inputs = prepare_inputs(config, vocabulary, texts)
            on_leader(lambda: warn_of_changed_text(run, inputs.sources))
            self._frozen = objective.load_frozen(vocabulary, devices)
            _describe(self._program)

            self._keeper = Keeper(run, inputs)
            cleanup.callback(self._keeper.checkpoints.close)
            self.step, found = self._keeper.resume(self._program.state_shapes)
            weights = found.get("weights")
            self.has_inherited = not self.step and weights is not None
            self.state = State(**found) if self.step else self._program.initial_state(weights)
            if not found:
                first = objective.first_weights(self.state.weights, self._frozen)
                self.state = self.state._replace(weights=first)
            self._cleanup = cleanup.pop_all()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if not self._closed:
            self._keeper.finish(self.step)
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
        with self._retreating():
            meter.add(self.step, arrays)

    def metrics(self) -> Metrics:
        """The newest step's loss and other metrics, and the speed since they were last read."""
        with self._retreating():
            metrics = self._running().meter.read()
        self._keeper.checkpoints.raise_failure()
        seen = self._keeper.seen
        return metrics and metrics | {"tokens_seen": seen.tokens, "epochs": seen.epochs}

    def log(self, metrics: Mapping[str, float]) -> None:
        """Adds values to this step's line in `metrics.jsonl`, and to TensorBoard."""
        if metrics_log := self._running().metrics_log:
            self._check_lock()
            metrics_log.write(self.step, {name: float(value) for name, value in metrics.items()})

    def save(self) -> None:
        """Writes a checkpoint of this step in the background, unless there is one."""
        if self.step == self._keeper.saved_step:
            return
        with self._retreating():
            self._running().meter.settle()
        if metrics_log := self._running().metrics_log:
            self._check_lock()
            metrics_log.flush()
        self._keeper.save(self.step, self.state)

    def wait(self) -> None:
        """Returns once the newest checkpoint is written and read back."""
        self._keeper.checkpoints.wait()

    def validate(self) -> Metrics:
        """Scores the dev set. If this step is saved, its checkpoint competes to be `best`."""
        scores = self._validation(self.state.weights)
        if self.step and self.step == self._keeper.saved_step:
            self._keeper.add_scores(scores)
        return scores

    @property
    def sources(self) -> list[dict[str, Any]]:
        """The digest and size of each source, as the run's history records them."""
        return self._inputs.sources

    def dev_history(self) -> list[dict[str, Any]]:
        """The logged lines with dev scores up to this step, since the dev set last changed."""
        digest = self._dev_digest
        first = self.step
        for start in reversed(self.run.history()):
            if start.get("dev_digest", digest) not in (digest, None):
                break
            first = min(first, start["from_step"])
        lines = read_metrics(self.run.path)
        return [line for line in lines if "dev_loss" in line and first < line["step"] <= self.step]

    @property
    def _dev_digest(self) -> str | None:
        return (self._keeper.dev_measure or {}).get("digest")

    @property
    def can_validate(self) -> bool:
        return self._inputs.dev is not None

    @property
    def is_skipping(self) -> bool:
        """Whether the newest step whose metrics were read was skipped for not being finite."""
        return self._running().meter.skipping > 0

    @functools.cached_property
    def _validation(self) -> Validation:
        _, sizes, vocabulary, _, dev, _, parent_dev = self._inputs
        if dev is None:
            raise UserError(
                "There is nothing to validate on. Set data.dev, and train.eval_every to a number "
                "from 1 to train.steps."
            )
        mesh, graph = self._program.mesh, self._program.graph
        sizes = {**self.run.directions(), **sizes} if self.run.started() else sizes
        model = TrainedModel(self.config, vocabulary, sizes, mesh, graph, self.state.weights)
        return Validation(dev, model, parent_dev)

    @contextlib.contextmanager
    def _retreating(self) -> Iterator[None]:
        """Around whatever takes in a step's loss."""
        try:
            yield
        except Diverged as error:
            self._closed = True  # its state must not be saved
            raise self._keeper.retreat(error) from None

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
            if self.run.started():
                self._keeper.label_old_scores()
            start = {"from_step": self.step, "sources": inputs.sources}
            self.run.record_start(
                self.config,
                inputs.vocabulary.files(),
                inputs.sizes,
                start | {"rows_seen": self._keeper.seen.rows, "dev_digest": self._dev_digest},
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
        meter = Meter(program, self._keeper.watch)
        remaining = max(self.config.train.steps - self.step, 0)
        batches = feed(inputs.rows, program, self._keeper.seen.rows, remaining)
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
    for text in (*program.warnings(), *idle_hardware()):
        log.warning("%s", text)
