"""When one read fails, Orbax abandons the others, and Python prints a page about each of them."""

import functools
import logging
import re
import sys

_STORAGE = re.compile("orbax|tensorstore", re.IGNORECASE)


def _is_about_something_else(record: logging.LogRecord) -> bool:
    return not _STORAGE.search(f"{record.getMessage()} {record.exc_info}")


@functools.cache
def silence() -> None:
    """For the rest of the process, as they are collected at any later time."""
    logging.getLogger("asyncio").addFilter(_is_about_something_else)
    report = sys.unraisablehook

    def report_others(event: "sys.UnraisableHookArgs") -> None:
        code = getattr(event.object, "cr_code", None)
        is_read = code and _STORAGE.search(code.co_filename)
        if not is_read and str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = report_others
