"""A training run's checkpoints: where it resumes, what it has seen, and which one is sound."""

import functools
import logging
import math
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from etils import epath

from gshard_moe import migration
from gshard_moe.cluster.processes import is_leader, on_leader
from gshard_moe.config import Config
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import UserError
from gshard_moe.runs.checkpoints import DECAYS_TO, CheckpointWriter
from gshard_moe.runs.record import CHECKPOINTS, Record, note_saved, note_steps, seconds_between
from gshard_moe.runs.resolve import RATE
from gshard_moe.training.divergence import Diverged, LossMonitor, ceiling
from gshard_moe.training.schedule import Schedule
from gshard_moe.training.step import State

log = logging.getLogger(__name__)


class Seen(NamedTuple):
    """How much data a run has trained on."""

    rows: int = 0  # which is also the position in the data
    tokens: int = 0
    epochs: float = 0.0  # passes over all rows; sampling visits a small direction more often


class Checkpointing:
    """Call `resume` first, and then `watch` for each step."""

    def __init__(
        self,
        path: epath.Path,
        record: Record | None,
        config: Config,
        vocabulary: Vocabulary,
        corpus_rows: int,
    ) -> None:
        self._path, self._record, self._config = path, record, config
        self._vocabulary, self._corpus_rows = vocabulary, corpus_rows
        self._vocab_size = vocabulary.sizes[1] or vocabulary.sizes[0]
        on_saved = functools.partial(note_saved, path)
        self.writer = CheckpointWriter(path / CHECKPOINTS, config.train.keep_checkpoints, on_saved)

    def resume(self, shapes: State, base: Any = None) -> tuple[int, dict[str, Any]]:
        """The newest checkpoint that loads, or else step 0 and nothing."""
        if self._record and self._record.has_saved and not on_leader(self.writer.steps):
            raise UserError(
                f"The checkpoints of {self._path} are gone, so training would start again. "
                f"Put {self.writer.folder} back, or start a new run in another --workdir."
            )
        digest, self._superseded = self._vocabulary.digest, on_leader(self._early_decay)
        step, found = self.writer.resume(digest, base, self._superseded, **shapes._asdict())
        progress = on_leader(lambda: self._progress(step))
        self.saved_step, self.seen = step, Seen(**progress["seen"])
        self.schedule = self._schedule(step, progress)
        self.earlier_seconds: float = progress["budget"]["seconds"]
        self._monitor = LossMonitor(self._vocab_size, step if found else None, progress["doubt"])
        return step, found

    def set_aside_early_decay(self) -> bool:
        """Whether there is one, as the run is extended. Call it before the first step."""

        def set_aside() -> list[str]:
            return [self.writer.set_aside(s, "decayed").name for s in reversed(self._superseded)]

        if aside := on_leader(set_aside):
            log.info("Extending the run from before its decay. Kept: %s", ", ".join(aside))
        return bool(aside)

    def watch(self, step: int, metrics: Mapping[str, float]) -> None:
        rows, seen = self._config.data.batch_rows, self.seen
        epochs = seen.epochs + rows / self._corpus_rows
        self.seen = Seen(seen.rows + rows, seen.tokens + int(metrics["tokens"]), epochs)
        self._monitor.add(step, metrics["loss"] if metrics["finite"] else math.nan)
        self.writer.protect(self._monitor.last_sound)

    def save(self, step: int, state: State, seconds: float) -> None:
        """`watch` must have had this step. `seconds` is the time in steps since the run began."""
        schedule = self.schedule
        progress: dict[str, Any] = {
            "seen": self.seen._asdict(),
            "doubt": self._monitor.doubt,
            "previous": self.saved_step,
            "budget": schedule.note() | {"seconds": seconds},
        }
        if step > schedule.decay_start:
            progress[DECAYS_TO] = schedule.last_step
        if self._config.train.time and is_leader():
            note_steps(self._path, schedule.settings())
        self.writer.save(step, self._vocabulary.digest, progress, **state._asdict())
        self.saved_step = step
        self._monitor.note_saved(step)

    def finish(self, step: int) -> None:
        """Judges the last checkpoint by the steps before it, as no later step will."""
        monitor = self._monitor
        if step != self.saved_step:
            return
        if not monitor.doubt:
            self.writer.protect(step)
        elif monitor.has_worsened and monitor.last_sound is not None:
            log.warning(
                "The loss has risen from %.3g to %.3g. Checkpoint %d is from before that, and is "
                "kept.",
                *(monitor.level, monitor.latest, monitor.last_sound),
            )

    def retreat(self, error: Diverged) -> Diverged:
        """Makes the last sound checkpoint the newest, and says how to go on from it."""
        self.writer.wait()
        steps, newest = on_leader(self.writer.steps), self._monitor.last_sound or 0
        sound = max((step for step in steps if step <= newest), default=None)

        def set_aside() -> list[str]:
            if sound is None:
                note_saved(self._path, False)
            return [self.writer.set_aside(step, "diverged").name for step in steps if step > newest]

        aside = on_leader(set_aside)
        state, aim = f"Checkpoint {sound} is the last sound one", "go on from it"
        if sound is None:
            state, aim = "There is no sound checkpoint", "start again"
        moved = f", and later ones are kept as {', '.join(aside)}" if aside else ""
        return Diverged(
            f"{error} {state}{moved}. To {aim} with a lower learning rate, run: gshard-moe train "
            f"--workdir={shlex.quote(str(self._path))} --set {RATE}={self._safer_rate():g}"
        )

    def _safer_rate(self) -> float:
        """The latest lower rate that this run has had, or else a third."""
        rate, starts = self._config[RATE], self._record.starts if self._record else ()
        earlier = (start.config[RATE] for start in reversed(starts))
        return next((old for old in earlier if old < rate), float(f"{rate / 3:.1g}"))

    def _early_decay(self) -> list[int]:
        """The checkpoints of a decay to an earlier end than the budget now has."""
        decayed = self.writer.decayed() if self._config.train.optimizer.schedule == "wsd" else {}
        steps = self.writer.steps()
        if not (decayed and steps[-1] in decayed):
            return []
        if self._schedule(steps[-1], self._progress(steps[-1])).last_step <= decayed[steps[-1]]:
            return []
        if len(decayed) == len(steps):
            raise UserError(
                f"The checkpoint before the decay of {self._path} is gone, and a longer run goes "
                "on from there. Put it back, or choose another train.optimizer.schedule."
            )
        return list(decayed)

    def _schedule(self, step: int, progress: Mapping[str, Any]) -> Schedule:
        epoch_steps = self._corpus_rows / self._config.data.batch_rows
        noted = {"epochs": Seen(**progress["seen"]).epochs, **progress["budget"]}
        return Schedule(self._config.train, step, epoch_steps, noted)

    def _progress(self, step: int) -> dict[str, Any]:
        record = self._record
        if not (step and record):
            return {"seen": {}, "doubt": {}, "budget": {"seconds": 0.0}}
        first = record.starts[0] if record.starts else record
        lines = [line for line in record.metrics() if line["step"] <= step]
        logged = {"budget": {"seconds": sum(seconds_between(lines))}}  # for earlier releases
        return logged | migration.progress(
            self.writer.progress(step),
            self.writer.steps(),
            lines,
            batch_rows=first.config.data.batch_rows,
            corpus_rows=self._corpus_rows,
            ceiling=functools.partial(ceiling, vocab_size=self._vocab_size),
        )
