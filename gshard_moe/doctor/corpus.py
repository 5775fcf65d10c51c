"""Whether every process can read the corpus, and load batches quickly enough."""

import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from gshard_moe.cluster.processes import is_leader, on_leader
from gshard_moe.config import Config
from gshard_moe.data.prepared.stream import TrainingRows
from gshard_moe.data.workers import Workspace
from gshard_moe.errors import Doubt
from gshard_moe.preparation.rows import grown_vocabulary, new_vocabulary, with_rows
from gshard_moe.training.inputs import Texts, find_texts
from gshard_moe.training.opening import Opened

Result = TypeVar("Result")

_READING_SECONDS = 30
_TIMED_BATCHES = 12


def check_corpus(config: Config) -> str:
    """The leader goes first, to fill the cache. A large corpus is read for only so long."""

    def describe() -> str:
        sizes = _texts(config).corpus.sizes
        return f"{sum(sizes.values()):,} training lines in {len(sizes)} direction(s)"

    found = on_leader(lambda: _in_time(describe))
    if found and not is_leader():
        found = _in_time(describe)
    if not found:
        raise Doubt(
            f"No fault showed in {_READING_SECONDS} s, but not all of it was read. "
            "`gshard-moe check` reads it to the end."
        )
    return found


def check_input(opened: Opened, step_seconds: float | None) -> str:
    """Times this process's share of some batches. `step_seconds` is that at peak rates."""
    config, record, parent, _ = opened

    def training_rows() -> TrainingRows:
        corpus, held_out, *_ = _texts(config)
        if parent:
            vocabulary, _ = grown_vocabulary(config, parent.config, parent.vocabulary, corpus)
        else:
            vocabulary = record.vocabulary if record else new_vocabulary(corpus)
        return TrainingRows(config, with_rows(corpus, vocabulary, held_out), vocabulary)

    if not (rows := _in_time(training_rows)):
        raise Doubt(
            f"The corpus was not tokenised within {_READING_SECONDS} s, and the devices of each "
            "host would wait for that. Run `gshard-moe prepare` first."
        )
    own = np.arange(jax.process_index(), config.data.batch_rows, jax.process_count())
    rows.load(own)  # which opens the connections
    start = time.perf_counter()
    list(rows.batches(own, config.data.batch_rows, _TIMED_BATCHES))
    seconds = (time.perf_counter() - start) / _TIMED_BATCHES
    found = f"{1000 * seconds:.1f} ms for a process's {len(own)} rows of a batch"
    if step_seconds and seconds > step_seconds and config.data.prepared:
        raise Doubt(
            f"It takes {found}, and a step at peak rates {1000 * step_seconds:.1f} ms. Keep the "
            "prepared folder in the hosts' region, or on a local disk."
        )
    return found


def _texts(config: Config) -> Texts:
    return find_texts(config, Workspace.in_cache()._replace(starts_processes=False))


def _in_time(work: Callable[[], Result]) -> Result | None:
    """None if it takes too long. What it has finished stays cached."""
    result: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # an executor's would delay the exit
    return result.result() if concurrent.futures.wait([result], _READING_SECONDS).done else None
