"""Errors that commands show as one message, without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(ValueError):
    """A mistake in the input. The message names the cause and the remedy; commands exit 2."""


class TooLarge(UserError):
    """A model that does not fit the devices' memory."""


class RunError(RuntimeError):
    """A failure that is no bug, such as a diverged run; commands exit 1."""


class Damaged(RunError):
    """A checkpoint whose files are at fault, and not the means of reading them."""


class Doubt(Exception):
    """What `doctor` warns of: it does not stop a run, but costs time or money."""


class Stopped(Exception):
    """A run that saved and ended because of a signal; commands exit 128 plus its number."""

    def __init__(self, signal: int, message: str, finished: bool = False) -> None:
        """`finished` says that the signal came too late to cut anything short."""
        super().__init__(message)
        self.signal = signal
        self.finished = finished


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or else lists them."""
    choices = sorted(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def first_few(items: Sequence[object], most: int = 8) -> str:
    """A shortened list, such as `de, fr and 3 more`."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more
