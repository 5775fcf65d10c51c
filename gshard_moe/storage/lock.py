"""One writer to a run folder: by a file lock on a disk, and by a lease where there is none."""

import contextlib
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
from etils import epath

from gshard_moe.errors import RunError, UserError
from gshard_moe.storage import paths

log = logging.getLogger(__name__)

LEASE_SECONDS = 60.0

LOCK_NAME = ".trainer.lock"

Check = Callable[[], None]  # raises if the lock has been lost


def locked(folder: epath.Path) -> contextlib.AbstractContextManager[Check]:
    if paths.is_remote(folder):
        return _lease(folder / LOCK_NAME)
    return _file_lock(Path(folder, LOCK_NAME))


def require_visible(folder: epath.Path) -> None:
    """Waits until another process's lock shows here. A network disk may show a new file late."""
    deadline = time.monotonic() + LEASE_SECONDS
    while not (folder / LOCK_NAME).exists():
        if time.monotonic() > deadline:
            raise UserError(f"Not all processes see {folder}. Use a shared disk or a bucket.")
        time.sleep(1)


def _in_use(folder: os.PathLike[str]) -> UserError:
    return UserError(f"Another process is using {folder}. Stop it, or choose another folder.")


@contextlib.contextmanager
def _file_lock(path: Path) -> Iterator[Check]:
    """The system drops this lock when its process dies."""
    if path.parent.is_file():
        raise UserError(f"The workdir {path.parent} is a file. Choose a new folder.")
    created = [folder for folder in path.parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        check: Check = lambda: None  # noqa: E731
        try:
            held.enter_context(filelock.FileLock(path, timeout=0, fallback_to_soft=False))
        except filelock.Timeout:
            raise _in_use(path.parent) from None
        except OSError:  # some cluster file systems have no locks
            check = held.enter_context(_lease(paths.as_path(path)))
        try:
            yield check
        finally:
            with contextlib.suppress(OSError):  # a run that never began leaves no folder
                path.unlink()
                for folder in created:
                    folder.rmdir()


@contextlib.contextmanager
def _lease(path: epath.Path) -> Iterator[Check]:
    """A lock that its holder keeps rewriting. An unchanging one is free; no clocks are compared."""
    owner, ended, lost = uuid.uuid4().hex, threading.Event(), threading.Event()

    def read() -> str:
        try:
            return path.read_text()
        except FileNotFoundError:
            return ""

    def write() -> None:
        path.write_bytes(f"{owner} {uuid.uuid4().hex}".encode())

    def renew() -> None:
        while not ended.wait(LEASE_SECONDS / 6):
            try:
                if (found := read()) and not found.startswith(owner):
                    return lost.set()
                write()
            except Exception as error:  # storage clients raise their own kinds
                log.warning("Could not renew the lease %s: %s", path, error)

    def check() -> None:
        if lost.is_set():
            raise RunError(f"Another trainer took over {path.parent}, so this one stops.")

    if before := read():
        log.info("Waiting up to %d s for the last trainer's lease to run out", LEASE_SECONDS)
        deadline = time.monotonic() + LEASE_SECONDS
        while (found := read()) and time.monotonic() < deadline:
            if found != before:
                raise _in_use(path.parent)
            time.sleep(LEASE_SECONDS / 30)
    write()
    time.sleep(LEASE_SECONDS / 30)  # of two that start together, the last to write wins
    if not read().startswith(owner):
        raise _in_use(path.parent)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield check
    finally:
        ended.set()
        renewer.join()
        if read().startswith(owner):
            path.unlink(missing_ok=True)  # a request that is repeated finds it gone
