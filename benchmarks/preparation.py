"""Preparing a large corpus, with `check`: time, memory and a warm start. For Linux.

The time is that of the whole command, which also trains a vocabulary. SentencePiece's own rate is
for encoding alone: the same text, already in memory, on all cores, by the quickest of its calls.
The pairs are made up: 4 to 12 words a side, drawn from 30,000 by Zipf's law.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import sentencepiece

# Pairs, directions, and the forms to read them from.
CASES = [
    (1_000_000, 1, ["text", "tsv", "parquet"]),
    (10_000_000, 1, ["text", "tsv", "parquet"]),
    (200_000, 1000, ["text"]),
]
FIRST = "aaa-ZZ"  # the source language of the first direction
PEER_PAIRS = 1_000_000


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


def write_tables(folder: Path) -> None:
    """The first direction again, as `t.tsv` and `t.parquet`."""
    sides = [(folder / f"t.{FIRST}-en.{language}").open() for language in (FIRST, "en")]
    with sides[0], sides[1], (folder / "t.tsv").open("w") as table:
        table.write(f"{FIRST}\ten\n")
        table.writelines(f"{source[:-1]}\t{target}" for source, target in zip(*sides, strict=True))
    tabs = pyarrow.csv.ParseOptions(delimiter="\t")
    rows = pyarrow.csv.read_csv(folder / "t.tsv", parse_options=tabs)
    pyarrow.parquet.write_table(rows, folder / "t.parquet")


def sentencepiece_rate(folder: Path) -> float:
    """In pairs a second, with the vocabulary that `check` has just trained."""
    [model] = folder.glob("cache/vocabularies/*/*.model")
    processor = sentencepiece.SentencePieceProcessor(model_file=str(model))
    texts = []
    for language in FIRST, "en":
        texts += (folder / f"t.{FIRST}-en.{language}").read_text().splitlines()
    seconds = []
    for name in {"encode", "encode_as_numpy"} & set(dir(processor)):
        for size in 2_000, 50_000:
            start = time.perf_counter()
            for i in range(0, len(texts), size):
                getattr(processor, name)(texts[i : i + size], num_threads=os.cpu_count())
            seconds.append(time.perf_counter() - start)
    return len(texts) / 2 / min(seconds)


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


def check(folder: Path, form: str) -> tuple[float, int]:
    overrides = [
        "data.train=t.{pair}.{lang}" if form == "text" else f"data.train=t.{form}",
        "data.directions=xx-en" if form == "text" else f"data.directions={FIRST}:en",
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
    for pairs, directions, forms in CASES:
        with tempfile.TemporaryDirectory() as name:
            write_corpus(folder := Path(name), pairs, directions)
            if directions == 1:
                write_tables(folder)
            for form in forms:
                (cold, peak), (warm, _) = check(folder, form), check(folder, form)
                print(
                    f"{pairs:,} pairs, {directions} directions, {form}: {cold:.1f} s, "
                    f"{pairs / cold:,.0f} pairs/s, {peak} MiB; {warm:.1f} s with a warm cache",
                    flush=True,
                )
                if (pairs, form) == (PEER_PAIRS, "text"):
                    rate = sentencepiece_rate(folder)
                    print(f"SentencePiece alone: {rate:,.0f} pairs/s", flush=True)
                shutil.rmtree(folder / "cache")


if __name__ == "__main__":
    main()
