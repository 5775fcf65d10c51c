"""Turning SIGTERM and Ctrl-C into a step at which all processes stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

import jax

from gshard_moe.cluster.processes import share_sigterm, sigterm_agreed


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], int | None]]:
    """A function to call at each step. It gives a signal's number to stop."""
    received: list[int] = []
    shared = jax.distributed.is_initialized()  # then JAX handles SIGTERM, and finds a common step

    if shared:
        share_sigterm()

    handler = signal.getsignal(signal.SIGINT)
    interrupt = handler if callable(handler) else signal.default_int_handler

    def note(number: int, _: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, interrupt)  # a second Ctrl-C does not wait
        if shared:
            os.kill(os.getpid(), signal.SIGTERM)

    def requested() -> int | None:
        due = sigterm_agreed() if shared else received
        return (received[0] if received else signal.SIGTERM) if due else None

    numbers = [signal.SIGINT] if shared else [signal.SIGINT, signal.SIGTERM]
    allowed = threading.current_thread() is threading.main_thread()
    # A handler that C code set shows as None, and could not be put back.
    numbers = [number for number in numbers if allowed and signal.getsignal(number) is not None]
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
