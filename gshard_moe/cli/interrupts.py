"""Making Ctrl-C end a command, wherever Python happens to be.

A KeyboardInterrupt is lost in a callback of the garbage collector, of which JAX has one, and an
import that it breaks raises other errors. So the signal itself is remembered.
"""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

MESSAGE, STATUS = "Error: Interrupted.", 130

_GRACE_SECONDS = 2  # for cleaning up


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """After Ctrl-C the block ends with KeyboardInterrupt, or else the process ends soon."""
    deadline = threading.Timer(_GRACE_SECONDS, _exit_now)
    deadline.daemon = True
    received = threading.Event()

    def interrupt(_: int, frame: FrameType | None) -> None:
        if _is_importing(frame):  # an error in a half-made extension module can crash Python
            _exit_now()
        if not received.is_set():
            received.set()
            deadline.start()
        raise KeyboardInterrupt

    sys.unraisablehook = _report_unraisable
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        deadline.cancel()
        if received.is_set():
            raise KeyboardInterrupt


def _is_importing(frame: FrameType | None) -> bool:
    return any(
        "importlib._bootstrap" in f.f_code.co_filename for f, _ in traceback.walk_stack(frame)
    )


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    if isinstance(event.exc_value, KeyboardInterrupt):
        _exit_now()
    # After a failed read or write, Orbax's other ones end with nobody left to tell.
    coroutine = getattr(event.object, "cr_code", None)
    is_from_orbax = coroutine and "orbax" in coroutine.co_filename
    if not is_from_orbax and str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _exit_now() -> NoReturn:
    """Exits without cleaning up. That is safe, since every file of a run survives a kill."""
    os.write(2, f"{MESSAGE}\n".encode())
    os._exit(STATUS)
