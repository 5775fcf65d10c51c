"""Preparing a large corpus, with `check`: time, memory and a warm start. For Linux.

The pairs are made up: 4 to 12 words a side, drawn from 30,000 by Zipf's law.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CASES = [(1_000_000, 1), (10_000_000, 1), (200_000, 1000)]  # pairs, directions


def write_corpus(folder: Path, pairs: int, directions: int) -> None:
    rng, letters = np.random.default_rng(0), list("abcdefghijklmnopqrstuvwxyz")
    words = np.array(
        ["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(30_000)], object
    )
    odds = 1 / np.arange(1, len(words) + 1)
    halves = {
        n: np.array(
            [" ".join(row) for row in rng.choice(words, (50_000, n), p=odds / odds.sum())], object
        )
        for n in range(2, 7)
    }
    table = np.stack(list(halves.values()))
    for code in (
        "".join(letters[int(digit)] for digit in f"{i:03}") + "-ZZ" for i in range(directions)
    ):
        for start in range(0, pairs // directions, 500_000):
            size_N2 = rng.integers(len(table), size=(min(500_000, pairs // directions - start), 2))
            for language in code, "en":
                half_N2 = table[size_N2, rng.integers(table.shape[1], size=size_N2.shape)]
                with (folder / f"t.{code}-en.{language}").open("a") as file:
                    file.writelines(half_N2[:, 0] + " " + half_N2[:, 1] + "\n")


def anonymous_mebibytes(pid: int) -> int:
    """Of a process and all its children."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        children = [
            c for p in Path(f"/proc/{pid}/task").glob("*/children") for c in p.read_text().split()
        ]
        return int(status.split("RssAnon:")[1].split()[0]) // 1024 + sum(
            map(anonymous_mebibytes, children)
        )
    except (OSError, IndexError):  # it has just ended
        return 0


def check(folder: Path) -> tuple[float, int]:
    overrides = [
        "data.train=t.{pair}.{lang}",
        "data.directions=xx-en",
        "data.row_length=128",
        "data.vocab.size=32000",
    ]
    command = ["-m", "gshard_moe", "check", "--config=tiny", *(f"--set={o}" for o in overrides)]
    env, start, peak = (
        os.environ | {"GSHARD_MOE_CACHE": str(folder / "cache")},
        time.perf_counter(),
        0,
    )
    with subprocess.Popen(
        [sys.executable, *command], cwd=folder, env=env, stdout=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            peak = max(peak, anonymous_mebibytes(run.pid))
            time.sleep(0.1)
    assert run.returncode == 0
    return time.perf_counter() - start, peak


def main() -> None:
    for pairs, directions in CASES:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(Path(folder), pairs, directions)
            (cold, peak), (warm, _) = check(Path(folder)), check(Path(folder))
        print(
            f"{pairs:,} pairs, {directions} directions: {cold:.1f} s, {pairs / cold:,.0f} pairs/s, "
            f"{peak} MiB; {warm:.1f} s with a warm cache",
            flush=True,
        )


if __name__ == "__main__":
    main()
