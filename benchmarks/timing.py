"""Timing contenders in turn, so that a busy machine slows them all alike."""

import argparse
import gc
import json
import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from gshard_moe.hardware.cpu import keep_freed_memory

keep_freed_memory()  # as the commands do; PyTorch, in the same process, gains from it too

Run = Callable[[], object]
Seconds = dict[str, list[float]]


def alternate(
    contenders: Mapping[str, Run], rounds: int, calls: int = 1, *, are_warm: bool = False
) -> Seconds:
    """Each contender must wait for its own result. A time is the mean of so many `calls`."""
    seconds: Seconds = {name: [] for name in contenders}
    for i in range(0 if are_warm else -1, rounds):  # round -1 warms up
        for name, run in contenders.items():
            start = time.perf_counter()
            for _ in range(calls):
                run()
            if i >= 0:
                seconds[name].append((time.perf_counter() - start) / calls)
    return seconds


def ratio(seconds: Seconds, slower: str, faster: str) -> float:
    return statistics.median(a / b for a, b in zip(seconds[slower], seconds[faster], strict=True))


class Pairs:
    """Compares two contenders at a time, so that no more than those need be in memory."""

    def __init__(self) -> None:
        self.seconds: Seconds = {}
        self.notes: dict[str, float] = {}

    def ratio(self, pair: Mapping[str, Run], rounds: int, calls: int = 1) -> float:
        """The first one's time over the second's."""
        print(f"Timing {' and '.join(pair)}", file=sys.stderr)
        gc.collect()  # earlier contenders may be held by cycles
        found = alternate(pair, rounds, calls)
        for name, values in found.items():
            self.seconds.setdefault(name, []).extend(values)
        return ratio(found, *pair)


def command_line(description: str, keys: Collection[str]) -> argparse.ArgumentParser:
    """For a benchmark whose arguments choose among its ratios."""

    def key(text: str) -> str:
        if text not in keys:
            raise argparse.ArgumentTypeError(f"'{text}' is not one of {', '.join(keys)}")
        return text

    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument(
        "keys", nargs="*", type=key, default=list(keys), metavar="KEY", help=", ".join(keys)
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    return parser


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def hardware() -> str:
    import jax

    name, info = platform.processor(), Path("/proc/cpuinfo")
    if info.exists() and "model name" in info.read_text():
        name = info.read_text().partition("model name")[2].splitlines()[0].strip("\t :")
    return (
        f"{os.cpu_count()} cores of {name}; {jax.devices()[0].device_kind}; JAX {jax.__version__}"
    )


def report(seconds: Seconds, ratios: Mapping[str, float], **notes: Any) -> None:
    """A table, or JSON with the flag --json."""
    times = {
        name: {"median": statistics.median(found), "least": min(found), "most": max(found)}
        for name, found in seconds.items()
    }
    if "--json" in sys.argv:
        print(
            json.dumps(
                {"hardware": hardware(), "seconds": times, "ratios": ratios, **notes}, indent=2
            )
        )
        return
    print(hardware())
    for name, found in times.items():
        median, least, most = (1000 * value for value in found.values())
        print(f"{name:<36}{median:9.1f} ms  ({least:.1f} to {most:.1f})")
    for name, value in {**ratios, **notes}.items():
        print(f"{name:<36}{value:9.3f}" if isinstance(value, float) else f"{name}: {value}")
