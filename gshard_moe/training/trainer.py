"""A run that is open for training: its state, and the things that a loop can do with it."""

import contextlib
import functools
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from gshard_moe.cluster.gpus import idle_hardware
from gshard_moe.cluster.processes import is_leader, leader_first, on_all, on_leader, require_same
from gshard_moe.config import Config, DataConfig, Direction, changed_keys
from gshard_moe.config.run import ENDLESS, require_config
from gshard_moe.data.prepared.stream import TrainingRows
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import UserError
from gshard_moe.models import VocabSizes
from gshard_moe.models.sizes import parameters
from gshard_moe.preparation.rows import open_corpus
from gshard_moe.runs.claiming import exclusive
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.ranking import Patience
from gshard_moe.runs.record import Record, write_start
from gshard_moe.sharding.collectives import count_collectives
from gshard_moe.sharding.mesh import MeshSizes, format_mesh
from gshard_moe.sharding.placement import Placement
from gshard_moe.storage.paths import PathName, as_path
from gshard_moe.storage.writes import reporting_write_errors
from gshard_moe.training import inputs
from gshard_moe.training.checkpointing import Checkpointing
from gshard_moe.training.divergence import Diverged
from gshard_moe.training.fine_tuning import start_from
from gshard_moe.training.footprint import require_room, require_room_to_validate
from gshard_moe.training.meter import Meter
from gshard_moe.training.metrics_log import MetricsLog
from gshard_moe.training.objective import OBJECTIVES
from gshard_moe.training.opening import open_run, require_same_config
from gshard_moe.training.step import Arrays, State, TrainStep
from gshard_moe.training.trackers import require_trackers, tracking
from gshard_moe.training.validation import Validation

log = logging.getLogger(__name__)

_TELLING_STEP = 30  # from which the steps in a budget of time are roughly known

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
        require_same_config(config)
        require_trackers(config.train.trackers)
        self.path = as_path(workdir)
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(reporting_write_errors(self.path))
            self._check_lock = cleanup.enter_context(exclusive(self.path))
            opened = open_run(config, self.path, init_from, _directions_of, bool(vocabulary))
            self.config, self.record, parent, self.teacher = opened
            self._build(parent, mesh, vocabulary)
            self._resume(cleanup)
            self._cleanup = cleanup.pop_all()
        self._closed = False

    def _build(self, parent: Record | None, sizes: MeshSizes, given: Vocabulary | None) -> None:
        """Finds the text and the vocabulary, and the step that trains on them."""
        config, train = self.config, self.config.train
        objective = OBJECTIVES.call(train.objective, train, options=train.objective_options)
        mesh = Placement.on_devices(config.model, config.sharding, sizes).mesh
        require_same("mesh", dict(mesh.shape))
        self.texts = leader_first(lambda: inputs.find_texts(config))
        if self.record:
            _tell_of_changes(self.record, config, self.texts)
        if parent:
            self.config = config = start_from(parent, config, self.texts.corpus, self.path, mesh)
            self.record = Record.open(self.path, shared=True)
        if self.record and self.record.is_fine_tuned and train.eval_every:
            self.texts = inputs.with_parent_dev(config, self.texts, self.record)
        dev = self.texts.scored.get("dev")
        criterion = {} if config.eval.best == "bleu" else {"best": config.eval.best}
        self._dev_measure = dev.measure(config, **criterion) if dev else {}

        self._vocabulary = inputs.find_vocabulary(config, self.texts.corpus, self.record, given)
        self._program = TrainStep(config, VocabSizes(*self._vocabulary.sizes), mesh, objective)
        on_all(lambda: require_room(self._program))
        if train.lora.rank and self.texts.scored:
            on_all(lambda: require_room_to_validate(self._program))
        self._corpus = inputs.prepare_rows(config, self._vocabulary, self.texts)
        self._frozen = objective.load_frozen(self._vocabulary, mesh)
        _describe(self._program)

    def _resume(self, cleanup: contextlib.ExitStack) -> None:
        """Takes the state from the newest sound checkpoint, or else makes the first."""
        program, rows = self._program, sum(bitext.rows for bitext in self._corpus)
        self._saving = Checkpointing(self.path, self.record, self.config, self._vocabulary, rows)
        cleanup.callback(self._saving.writer.close)
        self.step, found = self._saving.resume(program.state_shapes, program.base_shapes)
        self._schedule = self._saving.schedule
        self._has_told_steps = False
        self.has_inherited = bool(found) and not self.step
        inherited = None if self.step else found.get("weights")
        self._base = None  # the weights under LoRA's adapters
        if program.base_shapes:
            writer, digest = self._saving.writer, self._vocabulary.digest
            self._base = inherited or writer.restore_base(digest, program.base_shapes)
            inherited = None
        self.state = State(**found) if self.step else program.initial_state(inherited)
        if not found:
            first = program.objective.first_weights(self.state.weights, self._frozen)
            self.state = self.state._replace(weights=first)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if not self._closed:
            self._saving.finish(self.step)
        self._closed = True
        self._cleanup.__exit__(*error)

    def close(self) -> None:
        """Waits for the last save and frees the folder, as the end of a `with` block does."""
        self.__exit__(None, None, None)

    @property
    def last_step(self) -> int:
        """The step at which the budget ends. With `train.time`, it is revised during training."""
        return self._schedule.last_step

    def compile(self) -> None:
        """Compiles the step and records the start of the run. The first step would do so too."""
        self._running()

    def train_step(self) -> Metrics:
        """Trains on the next batch, and returns that step's metrics."""
        self.start_step()
        return self.metrics()

    def start_step(self) -> None:
        """Like `train_step`, but returns while the devices work. `metrics` waits for them."""
        if self.step >= self.last_step:
            budget = self.config.train.budget
            raise UserError(f"The run is at its last step, {self.step}. Raise train.{budget}.")
        update, batches, meter, _ = self._running()
        if self.step == self._schedule.decay_start:  # from where a longer run can go on
            self.save()
        meter.start_clock()
        step, rate = np.int32(self.step + 1), np.float32(self._schedule.rate(self.step + 1))
        base = {"base": self._base} if self._base else {}
        self.state, arrays = update(self.state, next(batches), step, rate, self._frozen, **base)
        self.step += 1
        with self._retreating():
            meter.add(self.step, arrays)
        if self.step == self._schedule.next_check:
            self._check_clock()

    def metrics(self) -> Metrics:
        """The newest step's loss and other metrics, and the speed since they were last read."""
        with self._retreating():
            metrics = self._running().meter.read()
        self._saving.writer.raise_failure()
        seen = self._saving.seen
        progress = {"tokens_seen": seen.tokens, "epochs": seen.epochs}
        if self.config.train.budget != "steps":
            progress["last_step"] = self.last_step
        return metrics and metrics | progress

    def log(self, metrics: Mapping[str, float]) -> None:
        """Adds values to this step's line in `metrics.jsonl`, and to TensorBoard."""
        if metrics_log := self._running().metrics_log:
            self._check_lock()
            metrics_log.write(self.step, {name: float(value) for name, value in metrics.items()})

    def save(self) -> None:
        """Writes a checkpoint of this step in the background, unless there is one."""
        if self.step == self._saving.saved_step:
            return
        seconds = self._stop_clock()
        if metrics_log := self._running().metrics_log:
            self._check_lock()
            metrics_log.flush()
        self._saving.save(self.step, self.state, seconds)

    def wait(self) -> None:
        """Returns once the newest checkpoint is written and read back."""
        self._saving.writer.wait()

    def validate(self) -> Metrics:
        """Scores the dev set. If this step is saved, its checkpoint competes to be `best`."""
        if self.step != self._saving.saved_step:
            self._stop_clock()
        scores = self._validation(self._program.whole_weights(self.state.weights, self._base))
        if self.step and self.step == self._saving.saved_step:
            self._saving.writer.add_scores(self.step, {**scores, "measured": self._dev_measure})
        return scores

    def patience(self) -> Patience:
        """Early stopping, as far as it had counted when the run was opened."""
        limit, record = self.config.train.patience, self.record
        if not (limit and record):
            return Patience(limit)
        lines = on_leader(lambda: record.validations(self.step, self._dev_measure.get("digest")))
        return Patience(limit, lines)

    @property
    def is_skipping(self) -> bool:
        """Whether the newest step whose metrics were read was skipped for not being finite."""
        return self._running().meter.skipping > 0

    @functools.cached_property
    def _validation(self) -> Validation:
        if not self.texts.scored:
            raise UserError(
                "There is nothing to validate on. Set data.dev, and train.eval_every to a number "
                "from 1 to train.steps."
            )
        directions = {**(self.record.directions if self.record else {}), **self.texts.corpus.sizes}
        model = TrainedModel(self.config, self._vocabulary, directions, self._program.mesh)
        return Validation(self.texts.scored, model)

    def _stop_clock(self) -> float:
        """Waits for the newest step, and returns the seconds in steps since the run began."""
        meter = self._running().meter
        with self._retreating():
            meter.settle()
        return self._saving.earlier_seconds + meter.seconds

    def _check_clock(self) -> None:
        """The leader's clock decides, so that all processes end at the same step."""
        own, train = self._stop_clock(), self.config.train
        seconds = on_leader(lambda: own)
        self._schedule.check(self.step, seconds)
        if self.step >= _TELLING_STEP and not self._has_told_steps:
            self._has_told_steps = True
            log.info("At this speed, %s are about %d steps", train.time, self.last_step)
            inputs.warn_of_repetition(self._corpus, self.last_step)

    @contextlib.contextmanager
    def _retreating(self) -> Iterator[None]:
        """Goes back to the last sound checkpoint if the block finds that the run has diverged."""
        try:
            yield
        except Diverged as error:
            self._closed = True  # its state must not be saved
            raise self._saving.retreat(error) from None

    def _running(self) -> _Running:
        if self._closed:
            raise UserError("This Trainer is closed. Call it inside its `with` block.")
        return self._started

    @functools.cached_property
    def _started(self) -> _Running:
        """Compiles and records the start on first use, so opening a finished run writes nothing."""
        program, seen = self._program, self._saving.seen
        update = program.compile(self._frozen)
        is_extended = self._saving.set_aside_early_decay()
        train, metrics_log = self.config.train, None
        if is_leader():
            config = self.config.updated(train=train.updated(**self._schedule.settings()))
            start = {
                "from_step": self.step,
                "sources": self.texts.sources,
                "rows_seen": seen.rows,
                "dev_digest": self._dev_measure.get("digest"),
            }
            write_start(
                *(self.path, config, self._vocabulary, self.texts.corpus.sizes),
                *(start, self.teacher),
                mesh=dict(program.mesh.shape),
                kernels=program.kernels(),
                processes=jax.process_count(),
                collectives=count_collectives(update.as_text() or ""),
            )
            trackers = self._cleanup.enter_context(tracking(self.path, self.step))
            metrics_log = MetricsLog(self.path, self.step, is_extended, trackers)
            self._cleanup.callback(metrics_log.close)
        on_all()
        if self.step:
            log.info("Resuming from step %d", self.step)
        meter = Meter(program, self._saving.watch)
        last_step = ENDLESS if train.time else self.last_step
        if not train.time:
            inputs.warn_of_repetition(self._corpus, last_step)
        remaining = max(last_step - self.step, 0)
        batches = inputs.feed(self._rows(last_step), program, seen.rows, remaining)
        return _Running(update, meter.timed(batches), meter, metrics_log)

    def _rows(self, last_step: int) -> TrainingRows:
        """A schedule of the data counts steps, whose rows depend on the earlier batch sizes."""
        earlier = self.record.starts if self.record else ()
        starts = [(own.from_step, own.rows_seen, own.config.data.batch_rows) for own in earlier]
        now = self.step, self._saving.seen.rows, self.config.data.batch_rows
        rows_before = functools.partial(inputs.rows_before, starts=[(0, 0, now[2]), *starts, now])
        return TrainingRows(self.config, self._corpus, self._vocabulary, rows_before, last_step)


def _directions_of(data: DataConfig) -> Collection[Direction]:
    return leader_first(lambda: open_corpus(data)).sizes


def _tell_of_changes(record: Record, config: Config, texts: inputs.Texts) -> None:
    def shown(value: Any) -> str:
        return f"[{', '.join(map(str, value))}]" if isinstance(value, tuple) else str(value)

    changes = changed_keys(record.config, config)
    for key, (old, new) in changes.items():
        log.info("Changed since the last start: %s: %s -> %s", key, shown(old), shown(new))
    for start in record.starts[-1:]:
        for split in "train", "dev", "test":
            if f"data.{split}" not in changes and not start.has_text(texts.sources, split):
                was, now = (
                    sum(source["lines"] for source in own if source["split"] == split)
                    for own in (start.sources, texts.sources)
                )
                log.warning(
                    "The text of data.%s has changed since the last start: %s lines, from %s.",
                    *(split, f"{now:,}", f"{was:,}"),
                )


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
    if program.base_shapes:
        log.info("LoRA trains %s parameters", f"{parameters(program.state_shapes.weights):,}")
    picked = (f"{operation} {form}" for operation, form in program.kernels().items())
    log.info("Kernels: %s", ", ".join(picked))
    for text in (*program.warnings(), *idle_hardware()):
        log.warning("%s", text)
