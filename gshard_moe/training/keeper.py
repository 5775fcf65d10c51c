"""A training run's checkpoints: where it resumes, what it has seen, and which one is sound."""

import logging
import math
import shlex
from collections.abc import Mapping
from typing import Any

from gshard_moe.cluster.processes import on_leader
from gshard_moe.config import changed_keys
from gshard_moe.errors import RunError, UserError
from gshard_moe.runs.checkpoints import CheckpointWriter
from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.metrics import read_metrics
from gshard_moe.training.inputs import Inputs
from gshard_moe.training.seen import Seen
from gshard_moe.training.soundness import Diverged, Soundness, implied_doubt
from gshard_moe.training.step import State

log = logging.getLogger(__name__)

_RATE = "train.optimizer.learning_rate"
_DEV_KEYS = ("data.dev", "data.directions", "train.eval_sentences", "decode.", "eval.")


class Keeper:
    """Call `resume` first, and then `watch` for each step."""

    def __init__(self, run: RunFolder, inputs: Inputs) -> None:
        self._run, self._inputs, self._config = run, inputs, inputs.config
        self._corpus_rows = sum(map(len, inputs.rows.parts))
        self._vocab_size = inputs.vocabulary.sizes[1] or inputs.vocabulary.sizes[0]
        keep = self._config.train.keep_checkpoints
        self.checkpoints = CheckpointWriter(run.checkpoints, keep, run.record_saved)
        self.dev_measure = inputs.dev.measure(self._config) if inputs.dev else None

    def resume(self, shapes: State) -> tuple[int, dict[str, Any]]:
        """The newest checkpoint that loads, or else step 0 and nothing."""
        on_leader(self._require_checkpoints)
        step, found = self.checkpoints.resume(self._inputs.vocabulary.digest, **shapes._asdict())
        progress = on_leader(lambda: self._progress(step))
        self.saved_step, self.seen = step, Seen(**progress["seen"])
        checkpoint = step if found else None
        self._soundness = Soundness(self._vocab_size, checkpoint, progress["doubt"])
        return step, found

    def watch(self, step: int, metrics: Mapping[str, float]) -> None:
        rows, tokens = self._config.data.batch_rows, int(metrics["tokens"])
        self.seen = self.seen.after(rows, tokens, self._corpus_rows)
        self._soundness.add(step, metrics["loss"] if metrics["finite"] else math.nan)
        self.checkpoints.protect(self._soundness.last_sound)

    def save(self, step: int, state: State) -> None:
        """`watch` must have had this step."""
        progress = {"seen": self.seen._asdict(), "doubt": self._soundness.doubt}
        self.checkpoints.save(step, self._inputs.vocabulary.digest, progress, **state._asdict())
        self.saved_step = step
        self._soundness.note_saved(step)

    def add_scores(self, scores: Mapping[str, float]) -> None:
        self.checkpoints.add_scores(self.saved_step, {**scores, "measured": self.dev_measure})

    def label_old_scores(self) -> None:
        """The first release did not say what a score measured. An unchanged config does."""
        history, changes = self._run.history(), changed_keys(self._run.config(), self._config)
        is_old = history and history[-1].get("inferred")
        if is_old and self.dev_measure and not any(key.startswith(_DEV_KEYS) for key in changes):
            self.checkpoints.label_scores(self.dev_measure | {"inferred": True})

    def finish(self, step: int) -> None:
        """No later step will judge a checkpoint of `step`, so the steps before it do."""
        soundness = self._soundness
        if step != self.saved_step:
            return
        if not soundness.doubt:
            self.checkpoints.protect(step)
        elif soundness.has_worsened and soundness.last_sound is not None:
            log.warning(
                "The loss has risen from %.3g to %.3g. Checkpoint %d is from before that, and is "
                "kept.",
                *(soundness.level, soundness.latest, soundness.last_sound),
            )

    def retreat(self, error: Diverged) -> RunError:
        """Makes the last sound checkpoint the newest, and says how to go on from it."""
        self.checkpoints.wait()
        steps, newest = on_leader(self.checkpoints.steps), self._soundness.last_sound or 0
        sound = max((step for step in steps if step <= newest), default=None)

        def set_aside() -> list[str]:
            later = [step for step in steps if step > newest]
            if sound is None:
                self._run.record_saved(False)
            return [self.checkpoints.set_aside(step, "diverged").name for step in later]

        aside, rate = on_leader(set_aside), on_leader(self._safer_rate)
        state, aim = f"Checkpoint {sound} is the last sound one", "go on from it"
        if sound is None:
            state, aim = "There is no sound checkpoint", "start again"
        moved = f", and later ones are kept as {', '.join(aside)}" if aside else ""
        workdir = shlex.quote(str(self._run.path))
        return RunError(
            f"{error} {state}{moved}. To {aim} with a lower learning rate, run: "
            f"gshard-moe train --workdir={workdir} --set {_RATE}={rate:g}"
        )

    def _safer_rate(self) -> float:
        """The latest lower rate that this run has had, or else a third."""
        rate = self._config.train.optimizer.learning_rate
        changes = [start["changed"] for start in self._run.history()]
        earlier = [changed[_RATE][0] for changed in changes if _RATE in changed]
        return next((old for old in reversed(earlier) if old < rate), float(f"{rate / 3:.1g}"))

    def _require_checkpoints(self) -> None:
        if not self.checkpoints.steps() and (self._run.has_saved() or self._was_due_to_save()):
            raise UserError(
                f"The checkpoints of {self._run.path} are gone, so training would start again. "
                f"Put {self._run.checkpoints} back, or start a new run in another --workdir."
            )

    def _was_due_to_save(self) -> bool:
        """The first release did not record its saves. One that a kill cut short leaves a draft."""
        run = self._run
        has_drafts = run.checkpoints.exists() and any(run.checkpoints.iterdir())
        if has_drafts or not any(start.get("inferred") for start in run.history()[-1:]):
            return False
        settings = run.config().train
        first_save = min(settings.checkpoint_every, settings.steps)
        return any(line["step"] >= first_save for line in read_metrics(run.path))

    def _progress(self, step: int) -> dict[str, Any]:
        if step and (stored := self.checkpoints.progress(step)):
            return stored
        if not step:
            return {"seen": Seen()._asdict(), "doubt": {}}
        lines = read_metrics(self._run.path)
        losses = {x["step"]: x["loss"] for x in lines if x["step"] <= step and x.get("loss")}
        doubt = implied_doubt(losses, self.checkpoints.steps(), self._vocab_size)
        return {"seen": Seen.implied(self._run, step, self._corpus_rows)._asdict(), "doubt": doubt}
