"""Joining the processes of a run, and agreeing among them. All of it also works in one process.

Messages go through JAX's coordination service and not through the devices, whose collectives time
out while one process is busy. JAX has no public name for that service's client.
"""

import collections
import itertools
import json
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import distributed
from jax.experimental import multihost_utils

from gshard_moe.cluster.deadline import deadline
from gshard_moe.cluster.launchers import find_launch
from gshard_moe.errors import Damaged, RunError, TooLarge, UserError
from gshard_moe.storage.cache import json_digest

_JOIN_SECONDS = 300

# A process that is silent for this long counts as dead, and the others exit.
_HEARTBEAT_SECONDS = 30
_FOREVER_MS = 365 * 86_400_000
_ERRORS = {error.__name__: error for error in (UserError, TooLarge, RunError, Damaged)}

_rounds: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
_sigterm_check = itertools.count()
_sigterm_seen = threading.Event()


def join(
    coordinator: str | None, count: int | None, index: int | None, seconds: int = _JOIN_SECONDS
) -> bool:
    """Connects to the other processes, waiting up to `seconds`. False if this one runs alone.

    Arguments that are None come from the launcher.
    """
    if not (launch := find_launch(coordinator, count, index)):
        return False
    address = launch.coordinator
    on_loopback = address and address.startswith(("localhost:", "127."))
    if address and launch.rank == 0:
        _require_free_port(address)
    jax.config.update("jax_enable_preemption_service", False)  # see `share_sigterm`
    too_late = (
        f"Not all processes joined within {seconds} s. Start the same command on every host, and "
        f"check that each can reach process 0{f' at {address}' if address else ''}."
    )
    try:
        with deadline(seconds, too_late):  # JAX's own timeout would abort the process
            jax.distributed.initialize(
                *launch[:3],
                cluster_detection_method=launch.method,
                coordinator_bind_address=address if on_loopback else None,
                initialization_timeout=2 * seconds,
                heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
                shutdown_timeout_seconds=_HEARTBEAT_SECONDS,
            )
    except ValueError as error:
        raise UserError(
            f"JAX could not find the other processes ({error}). "
            "Give --coordinator, --num_processes and --process_id."
        ) from None
    return True


def _require_free_port(address: str) -> None:
    """Refuses a port that is in use, on which JAX's service would crash."""
    port = int(address.rpartition(":")[2])
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Process 0 cannot listen on port {port}: {error}. Stop the earlier run, or give "
            "--coordinator another port."
        ) from None


def share_sigterm() -> None:
    """Stops SIGTERM from ending the processes, so that `sigterm_agreed` can report it.

    JAX would start this on joining, and then lose a signal that came before the first step.
    """
    if distributed.global_state.preemption_sync_manager is None:
        jax.config.update("jax_enable_preemption_service", True)
        distributed.global_state.initialize_preemption_sync_manager()
    sigterm_agreed()


def sigterm_agreed() -> bool:
    """Whether any process has had SIGTERM. It turns true at the same call in all of them."""
    # Calls are counted, and not steps, which begin again in each run of a sweep.
    if multihost_utils.reached_preemption_sync_point(next(_sigterm_check)):
        _sigterm_seen.set()
    return _sigterm_seen.is_set()


def require_same(what: str, value: Any) -> None:
    """Refuses a `value` that differs among the processes, which would otherwise deadlock."""
    digest = json_digest(value)
    if on_all(lambda: digest, lambda digests: len(set(digests))) > 1:
        raise UserError(f"The processes differ in their {what}. Give all the same.")


def is_leader() -> bool:
    """The leader builds what is shared, and is the only one to write logs and results."""
    return own_index() == 0


def own_index() -> int:
    """This process's place in `on_all`'s results. Unlike `jax.process_index`, opens no device."""
    return distributed.global_state.process_id if jax.distributed.is_initialized() else 0


def on_all(
    work: Callable[[], Any] = lambda: None,
    merge: Callable[[list[Any]], Any] = list,
    channel: str = "main",
) -> Any:
    """Runs `work` in each process, waits for all, and gives each the merged JSON results.

    An error in one process is raised in all. Calls pair up by their order, so another thread needs
    a `channel` of its own.
    """
    if not jax.distributed.is_initialized():
        return merge([work()])
    state, number = distributed.global_state, next(_rounds[channel])
    name = f"gshard_moe/{channel}/{number}"
    client: Any = state.client
    own_error = None
    try:
        outcome = {"value": work()}
    except Exception as error:
        own_error, kind = error, type(error).__name__
        prefix = "" if kind in _ERRORS else f"Process {state.process_id} failed with {kind}: "
        outcome = {"error": [kind, f"{prefix}{error}"]}
    if is_leader():
        keys = [f"{name}/{i}" for i in range(1, state.num_processes)]
        outcomes = [outcome, *(_receive(client, key) for key in keys)]
        client.key_value_delete(f"gshard_moe/{channel}/{number - 1}")  # all have now read that
        failure = next((found for found in outcomes if "error" in found), None)
        outcome = failure or {"value": merge([found["value"] for found in outcomes])}
        client.key_value_set(f"{name}/all", json.dumps(outcome))
    else:
        client.key_value_set(f"{name}/{state.process_id}", json.dumps(outcome))
        outcome = _receive(client, f"{name}/all")
    if "error" in outcome:
        kind, message = outcome["error"]
        if own_error and kind not in _ERRORS:
            raise own_error  # a bug, whose traceback is wanted
        raise _ERRORS.get(kind, RunError)(message)
    return outcome["value"]


def on_leader(work: Callable[[], Any]) -> Any:
    """Runs `work` in the leader while the others wait, and gives each its JSON result."""
    return on_all(work if is_leader() else lambda: None, lambda results: results[0])


def leader_first(work: Callable[[], Any]) -> Any:
    """Each process's own result of `work`. The leader goes first, to fill the cache."""
    results = []
    on_leader(lambda: results.append(work()))
    on_all(lambda: None if results else results.append(work()))
    return results[0]


def _receive(client: Any, key: str) -> Any:
    return json.loads(client.blocking_key_value_get(key, _FOREVER_MS))
