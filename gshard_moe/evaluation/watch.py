"""Scoring each checkpoint of a run as it trains. This writes nothing outside `eval/`."""

import functools
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

from gshard_moe.cluster.processes import on_leader
from gshard_moe.errors import Damaged, RunError, UserError
from gshard_moe.evaluation.evaluate import Checkpoint, Evaluation
from gshard_moe.evaluation.held_out import set_names
from gshard_moe.metrics.scores import SpBleu
from gshard_moe.runs.checkpoints import Checkpoints
from gshard_moe.runs.model import Removed, TrainedModel
from gshard_moe.runs.record import Record
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.storage.lock import LOCK_NAME
from gshard_moe.storage.paths import PathName, as_path, is_remote

log = logging.getLogger(__name__)

Summaries = list[dict[str, Any]]  # of one checkpoint, on each set

_POLL_SECONDS, _BUCKET_POLL_SECONDS = 2, 15
_TRIES = 5  # at reading a checkpoint from storage that is unavailable


def watch(
    workdir: PathName,
    split: str = "test",
    *,
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
    spbleu_model: PathName | None = None,
    glossary: PathName | None = None,
) -> Iterator[Summaries]:
    """Yields the scores of each checkpoint, oldest first, until training has finished.

    Results that are already under `eval/` are read back, so a restart repeats no work.
    """
    path = as_path(workdir)
    if path.is_file():
        raise UserError(f"The workdir {path} is a file. Give the folder that `train` writes.")
    if spbleu_model:
        SpBleu(spbleu_model)  # refuses a bad one before any wait
    pause = _BUCKET_POLL_SECONDS if is_remote(path) else _POLL_SECONDS
    done: set[tuple[int, str]] = set()
    opened_as = announced = None
    while True:
        record = Record.find(path, shared=True)
        # Before the checkpoints are listed, so that the last one cannot be missed.
        awaited = on_leader(functools.partial(_awaited, record, path))
        if record and _setup(record) != opened_as:
            opened_as = _setup(record)
            model = TrainedModel.of(record, record.config_with(overrides), mesh)
            names = set_names(model.config, split)
            evaluation = Evaluation(model, names, spbleu_model, glossary=glossary)
        if checkpoint := record and _oldest_new(record.checkpoints, done):
            done.add((checkpoint.step, checkpoint.digest))
            announced = None
            if summaries := _score(evaluation, checkpoint, pause):
                yield summaries
        elif awaited:
            if awaited != announced:
                log.info("%s", awaited)
                announced = awaited
            time.sleep(pause)
        else:
            log.info("Training has finished.")
            return


def _awaited(record: Record | None, path: PathName) -> str | None:
    """What is yet to come, in words. None once training has finished."""
    if not record:
        return f"Waiting for a run to start in {path}"
    is_open, has_finished = record.is_open, record.has_finished()
    if is_open and has_finished:  # it may be validating, or being extended
        return f"Waiting for the trainer to end. If it was killed, remove {path}/{LOCK_NAME}"
    if is_open:
        return "Waiting for the next checkpoint"
    if has_finished:
        return None
    return "No trainer is running, and the run has not finished. Waiting for it to resume"


def _setup(record: Record) -> object:
    """Changes if the trainer starts again with other settings, or a new run takes the folder."""
    return record.config.model_dump(exclude={"train"}), record.directions, record.starts[:1]


def _oldest_new(stored: Checkpoints, done: set[tuple[int, str]]) -> Checkpoint | None:
    """The oldest is the next that the trainer will remove."""

    def find() -> Checkpoint | None:
        kept = (Checkpoint.read(stored, step) for step in stored.steps())
        return next((one for one in kept if (one.step, one.digest) not in done), None)

    found = on_leader(find)
    return Checkpoint._make(found) if found else None


def _score(evaluation: Evaluation, checkpoint: Checkpoint, pause: float) -> Summaries:
    """A checkpoint's scores. They are empty if it is gone or damaged, and watching goes on."""
    tries_left = _TRIES
    while True:
        try:
            return [scored.summary for scored in evaluation.score(checkpoint, reuse=True)]
        except Removed as error:
            log.warning("%s A larger train.keep_checkpoints gives scoring more time.", error)
            return []
        except UserError as error:
            if not isinstance(error.__context__, Damaged):
                raise
            log.warning("Checkpoint %d is left out. %s", checkpoint.step, error.__context__)
            return []
        except RunError as error:
            tries_left -= 1
            if not tries_left:
                raise
            log.warning("%s Trying again.", error)
            time.sleep(pause)
