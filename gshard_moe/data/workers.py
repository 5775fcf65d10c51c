"""Spreading work over this machine's cores, or over a Dask cluster.

A task must give the same result wherever and however often it runs.
"""

import collections
import concurrent.futures
import contextlib
import functools
import logging
import multiprocessing.pool
import multiprocessing.resource_tracker
import os
import pickle
import signal
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import cloudpickle

from gshard_moe.errors import RunError, UserError
from gshard_moe.storage.cache import cache_root
from gshard_moe.storage.objects import SCRATCH, Store

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_PENDING = 2048  # tasks, which bounds the driver's memory
_THREADS = 32
_IDLE_SECONDS = 20  # after which a local worker ends
_CONNECTING_SECONDS = 30
_RESUMES = "Finished work is kept, and the same command goes on from there."

_pools: set[Any] = set()  # of local workers


class Workspace(NamedTuple):
    """Where the work on a corpus is stored, and who does it."""

    store: Store
    client: Any = None  # of Dask; without one, this machine works alone
    probe: str = ""  # a file in the store, which each worker must see
    starts_processes: bool = True

    @classmethod
    def in_cache(cls) -> Self:
        return cls(Store(os.path.abspath(cache_root())))

    @property
    def is_remote(self) -> bool:
        return bool(self.client) or self.store.is_remote

    def map(
        self, task: Callable[[Item], Result], items: Iterable[Item], is_heavy: bool
    ) -> Iterator[Result]:
        """The results in order. Without a cluster, only heavy work is worth starting processes."""
        calls = (functools.partial(task, item) for item in items)
        if self.client:
            return _in_order(self._on_cluster, calls)
        if is_heavy and self.starts_processes and _cores() > 1:
            return _on_cores(calls)
        return (call() for call in calls)

    def _on_cluster(self, call: Callable[[], Any]) -> Any:
        checked = functools.partial(_if_visible, self.store, self.probe, call)
        return self.client.submit(_run, cloudpickle.dumps(checked), pure=False)


@contextlib.contextmanager
def workspace(store: Store, scheduler: str | None) -> Iterator[Workspace]:
    """Joins the Dask cluster at `scheduler`, if there is one."""
    if not scheduler:
        yield Workspace(store)
        return
    with _connect(scheduler) as client:
        count = len(client.nthreads())
        log.info("The cluster has %d workers%s", count, "" if count else "; waiting for the first")
        store.put(probe := f"{SCRATCH}/{uuid.uuid4().hex}.probe", b"")
        try:
            yield Workspace(store, client, probe)
        finally:
            store.remove(probe)


def concurrently(
    call: Callable[[Item], Result], items: Sequence[Item], waits: bool
) -> list[Result]:
    """In threads if each call `waits` for a bucket or a cluster. The first error is raised."""
    if not waits or len(items) < 2:
        return list(map(call, items))
    with _stopping_workers(), multiprocessing.pool.ThreadPool(min(len(items), _THREADS)) as pool:
        return list(pool.imap(call, items))


def _in_order(submit: Callable[[Any], Any], calls: Iterable[Callable[[], Any]]) -> Iterator[Any]:
    pending: collections.deque[Any] = collections.deque()
    try:
        for call in calls:
            pending.append(submit(call))
            if len(pending) == _PENDING:
                yield _result(pending.popleft())
        while pending:
            yield _result(pending.popleft())
    finally:
        for future in pending:
            future.cancel()


def _result(future: Any) -> Any:
    try:
        return future.result()
    except concurrent.futures.BrokenExecutor:
        raise RunError(f"A worker was killed, perhaps for lack of memory. {_RESUMES}") from None
    except Exception as error:
        if not type(error).__module__.startswith("distributed."):
            raise
        reason = str(error).partition("\n")[0]
        raise RunError(f"The cluster has failed: {reason} {_RESUMES}") from None


def _run(pickled: bytes) -> Any:
    """We pickle a task ourselves, as Dask would search it for tasks of its own."""
    multiprocessing.current_process().daemon = False  # or a task could start no processes
    return pickle.loads(pickled)()


def _if_visible(store: Store, probe: str, call: Callable[[], Any]) -> Any:
    _require_visible(store, probe)
    return call()


@functools.lru_cache(8)
def _require_visible(store: Store, probe: str) -> None:
    """A worker without the shared disk would write to a folder of its own."""
    if store.get(probe) is None:
        raise UserError(
            f"The worker on {os.uname().nodename} does not see {store.root}. Name a folder "
            "on a shared disk or in a bucket; for `check`, set GSHARD_MOE_CACHE to one on a "
            "shared disk."
        )


def _connect(scheduler: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise UserError("--scheduler needs Dask. Install it: pip install '.[cluster]'") from None
    try:
        return distributed.Client(scheduler, timeout=_CONNECTING_SECONDS, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise UserError(f"--scheduler is an address such as tcp://head:8786: {error}") from None
    except OSError:
        raise RunError(
            f"No Dask scheduler answers at {scheduler}. Start one with `dask scheduler`."
        ) from None


def _cores() -> int:
    import loky

    return loky.cpu_count()


def _on_cores(calls: Iterable[Callable[[], Any]]) -> Iterator[Any]:
    with _stopping_workers():
        yield from _in_order(_on_a_core, calls)


@contextlib.contextmanager
def _stopping_workers() -> Iterator[None]:
    """After an error or Ctrl-C, Python would wait for running tasks before it exits."""
    try:
        yield
    except (Exception, KeyboardInterrupt):
        # Another thread's error may be the first in order, and must not become a killed worker.
        while _pools and threading.current_thread() is threading.main_thread():
            _pools.pop().shutdown(kill_workers=True)
        raise


def _pool() -> Any:
    import loky

    watch = {"initializer": _end_with, "initargs": (os.getpid(),)}
    return loky.get_reusable_executor(timeout=_IDLE_SECONDS, env=dict(os.environ), **watch)


def _end_with(driver: int) -> None:
    def watch() -> None:
        while os.getppid() == driver:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _on_a_core(call: Callable[[], Any]) -> Any:
    warnings.filterwarnings("ignore", "A worker stopped while some jobs")  # as idle ones do
    multiprocessing.resource_tracker.ensure_running()  # starting it later would unblock SIGINT
    _pools.add(pool := _pool())

    def submit() -> Any:
        # Workers inherit this thread's mask. One that gets Ctrl-C would print a traceback.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        return pool.submit(_run, cloudpickle.dumps(call))

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(submit).result()
