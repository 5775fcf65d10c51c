"""Claiming a folder to write to, so that no run is overwritten or left half written."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from gshard_moe.cluster.processes import is_leader, on_all, on_leader
from gshard_moe.config import Config, Direction
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import RunError, UserError
from gshard_moe.runs import record
from gshard_moe.runs.record import CHECKPOINTS, FILES, INFO, Record
from gshard_moe.storage import lock
from gshard_moe.storage.paths import PathName, as_path, is_remote
from gshard_moe.storage.writes import reporting_write_errors, write_json

_SHARED_FOLDERS = (record.EVAL, record.EVENTS)  # a new file in them does no harm


@contextlib.contextmanager
def new_run(
    path: epath.Path,
    config: Config,
    vocabulary: Vocabulary,
    directions: Mapping[Direction, int],
    origin: Mapping[str, Any],
    precision: str = "float32",
) -> Iterator[epath.Path]:
    """A run whose first weights come from elsewhere. It is written whole, or not at all.

    Hold the folder's lock. The block gets the folder of checkpoints, and writes checkpoint 0.
    """

    def begin() -> None:
        require_new(path)
        (path / CHECKPOINTS).rmtree(missing_ok=True)  # of a try that was cut short
        version = record.FLOAT32_VERSION if precision == "float32" else record.REDUCED_VERSION
        write_json(path / INFO, {"format_version": version, "origin": origin})

    def complete() -> None:
        lineage = dict(origin)
        if "workdir" in origin:  # with what the source says of itself, as it may be deleted
            source = Record.open(origin["workdir"])
            lineage["digests"] = list(map(source.checkpoints.digest, origin["steps"]))
            lineage["history"] = source.history()
        start = {"command": origin["command"], "to_step": 0, "origin": lineage}
        record.write_start(path, config, vocabulary, directions, start)
        written = Record.open(path)
        if (written.vocabulary.digest, written.config.model) != (vocabulary.digest, config.model):
            raise RunError(f"{path} does not read back as it was written. Check the disk.")

    on_leader(begin)
    try:
        yield path / CHECKPOINTS
        on_leader(complete)
    except BaseException:
        with contextlib.suppress(OSError):  # the first error says more
            for name in FILES if is_leader() else ():  # `run.json` last: it tells whose they are
                own = path / name
                own.rmtree() if own.is_dir() else own.unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def exclusive(path: epath.Path) -> Iterator[lock.Check]:
    """The leader holds a workdir for all processes. The result raises there if it has lost it."""
    record.require_place_for_run(path)
    checks: list[lock.Check] = []
    with contextlib.ExitStack() as held:

        def acquire() -> None:
            require_outside_runs(path)
            checks.append(held.enter_context(lock.locked(path)))

        on_leader(acquire)
        on_all(lambda: lock.require_visible(path))
        yield checks[0] if checks else lambda: None


@contextlib.contextmanager
def claiming(output: PathName) -> Iterator[epath.Path]:
    """Holds a new folder for `new_run`."""
    path = as_path(output)
    on_leader(lambda: require_new(path))
    with reporting_write_errors(path), exclusive(path):
        yield path


def require_new(path: epath.Path, is_copy: bool = True) -> None:
    """Refuses a folder in which a new run would overwrite anything.

    A start that was cut short may be repeated by its own kind: a copy of weights, or training.
    """
    require_outside_runs(path)
    if info := record.read_info(path):
        was_copy = "origin" in info and "mesh" not in info
        if (path / record.CONFIG).exists() or (is_copy and not was_copy):
            raise UserError(f"{path} already holds a run. Choose a new folder.")
        if was_copy and not is_copy:
            raise UserError(f"{path} is half written. Repeat the command that began it.")
    elif clash := next((name for name in FILES if (path / name).exists()), None):
        raise UserError(
            f"{path} is not a run folder, and a run would overwrite its {clash}. "
            "Choose another folder."
        )


def require_outside_runs(name: PathName) -> None:
    """Refuses a path that is, or lies in, a run's own files. It may lie beside them."""
    given = as_path(name)
    for path in {given, given if is_remote(given) else as_path(os.path.realpath(given))}:
        if path.name in (record.TIMING, record.LADDER) and any(path.parent.glob(f"*/{INFO}")):
            raise UserError(f"Cannot write {given}, which belongs to a sweep. Choose another path.")
        for part in path, *path.parents:
            is_own = part.name in (*FILES, record.TRANSLATIONS, lock.LOCK_NAME, *_SHARED_FOLDERS)
            is_harmless = part.name in _SHARED_FOLDERS and part != path and not path.exists()
            if is_own and not is_harmless and (part.parent / INFO).exists():
                raise UserError(
                    f"Cannot write {given}: {part.name} belongs to the run in {part.parent}. "
                    "Choose another path."
                )
