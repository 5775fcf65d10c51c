"""Preparing a large corpus, and streaming from it. For Linux, with two cores and 5 GB of disk.

  python benchmarks/preparation.py [--json] [speed] [workers] [memory] [manifest] [waiting]

The pairs are made up: 5 to 13 words a side, drawn from 30,000 by Zipf's law.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))

from gshard_moe import Config, load_config  # noqa: E402
from gshard_moe.data.prepared.folder import Prepared, store_at, with_prepared  # noqa: E402
from gshard_moe.data.prepared.stream import TrainingRows  # noqa: E402
from gshard_moe.preparation.rows import new_vocabulary  # noqa: E402
from tests.bucket import Store  # noqa: E402
from tests.commands import free_address  # noqa: E402

MILLION = 1_000_000
SETTINGS = [
    "data.directions=de-en",
    "data.row_length=256",
    "data.vocab.size=32000",
    "model.routing.group_size=256",
]
# One host of paper/moe_2048e_36l on 256. The step is `plan`'s estimate; the paper's took 1.39 s.
HOSTS, STEP_SECONDS, LATENCY_SECONDS = 256, 0.49, 0.05

# What `train` does from its config to its first batch, apart from building the model.
FIRST_BATCH = """
import sys, time
import numpy as np
from gshard_moe import load_config
from gshard_moe.data.prepared.folder import with_prepared
from gshard_moe.data.prepared.stream import TrainingRows
from gshard_moe.training import inputs

start = time.perf_counter()
config = with_prepared(load_config("paper/moe_2048e_36l", sys.argv[1:]), False)
texts = inputs.find_texts(config)
vocabulary = inputs.find_vocabulary(config, texts.corpus, None, None)
rows = TrainingRows(config, inputs.prepare_rows(config, vocabulary, texts), vocabulary)
rows.load(np.arange(64))
print(time.perf_counter() - start)
"""

Results = dict[str, float]


class Usage(NamedTuple):
    seconds: float
    mebibytes: list[float]  # at their peak: of the command, and of each watched process
    output: str


def write_corpus(folder: Path, millions: int, dev_lines: int = 2000) -> None:
    """`t.{lang}` and `dev.{lang}`. Each million has another word at the end of its lines."""
    rng, letters = np.random.default_rng(0), list("abcdefghijklmnopqrstuvwxyz")
    words = np.array(
        ["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(30_000)], object
    )
    odds = 1 / np.arange(1, len(words) + 1)
    drawn = (rng.choice(words, (50_000, n), p=odds / odds.sum()) for n in range(2, 7))
    halves = np.array([list(map(" ".join, own)) for own in drawn], object)
    size_N2 = rng.integers(len(halves), size=(MILLION, 2))
    for language in "de", "en":
        half_N2 = halves[size_N2, rng.integers(halves.shape[1], size=size_N2.shape)]
        text = "".join(half_N2[:, 0] + " " + half_N2[:, 1] + "\n")
        (folder / f"dev.{language}").write_text("\n".join(text.split("\n", dev_lines)[:-1]))
        with (folder / f"t.{language}").open("w") as file:
            for word in list(dict.fromkeys(words))[:millions]:
                file.write(text.replace("\n", f" {word}\n"))


def write_table(folder: Path) -> None:
    with (folder / "t.de").open() as de, (folder / "t.en").open() as en:
        rows = (f"{source[:-1]}\t{target}" for source, target in zip(de, en, strict=True))
        (folder / "t.tsv").write_text("de\ten\n" + "".join(rows))


def run(folder: Path, *arguments: str, watched: list[int] | None = None) -> Usage:
    """Python, with an empty cache."""
    env = os.environ | {"GSHARD_MOE_CACHE": str(folder / "cache"), "PYTHONPATH": str(ROOT)}
    start, peaks = time.perf_counter(), np.zeros(1 + len(watched or ()))
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=env, stdout=output)
        while process.poll() is None:
            peaks = np.maximum(peaks, list(map(peak_mebibytes, [process.pid, *(watched or ())])))
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        assert process.returncode == 0
        shutil.rmtree(folder / "cache", ignore_errors=True)
        output.seek(0)
        return Usage(seconds, peaks.tolist(), output.read())


def peak_mebibytes(pid: int) -> float:
    with contextlib.suppress(OSError, IndexError):  # it may just have ended
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    return 0


def command(name: str, train: str, *more: str) -> list[str]:
    changes = (f"--set={own}" for own in (*SETTINGS, f"data.train={train}", "data.dev=dev.{lang}"))
    return ["-m", "gshard_moe", name, "--config=tiny", *changes, *more]


def prepare(
    folder: Path, *more: str, train: str = "t.{lang}", watched: list[int] | None = None
) -> Usage:
    shutil.rmtree(folder / "out", ignore_errors=True)
    return run(folder, *command("prepare", train, "--output=out", *more), watched=watched)


@contextlib.contextmanager
def cluster(workers: int) -> Iterator[tuple[str, list[int]]]:
    """The flag that joins it, and the process of each worker, which has a core to itself."""
    import distributed

    address = free_address()
    dask, local = [sys.executable, "-m", "dask"], ["--host=127.0.0.1", "--no-dashboard"]
    local.append("--dashboard-address=127.0.0.1:0")
    commands = [[*dask, "scheduler", *local, f"--port={address.partition(':')[2]}"]]
    commands += [[*dask, "worker", address, *local, "--nthreads=1", "--no-nanny"]] * workers
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    started = [subprocess.Popen(own, env=env, stderr=subprocess.DEVNULL) for own in commands]
    try:
        for process, core in zip(started[1:], sorted(os.sched_getaffinity(0)), strict=False):
            psutil.Process(process.pid).cpu_affinity([core])
        with distributed.Client(address) as client:
            client.wait_for_workers(workers)
        yield f"--scheduler=tcp://{address}", [process.pid for process in started[1:]]
    finally:
        for process in started:
            process.kill()
            process.wait()


def speed(folder: Path) -> Results:
    """Whole commands, which also train the vocabulary."""
    write_corpus(folder, millions := 5)
    write_table(folder)
    found = {}
    for form, train in {"text": "t.{lang}", "tsv": "t.tsv"}.items():
        seconds = prepare(folder, train=train).seconds
        found[f"{form}_pairs_per_second"] = millions * MILLION / seconds
    corpus = opened(folder / "out")[1]
    counts = corpus.bitexts[0].findings.counts
    tokens = counts["source_tokens"] + counts["target_tokens"] + 2 * counts["pairs"]  # with ends
    return found | {
        "tokens_per_pair": tokens / counts["pairs"],
        "row_bytes_per_token": size_of(folder / "out/rows") / tokens,
        "folder_bytes_per_token": size_of(folder / "out") / tokens,
    }


def workers(folder: Path) -> Results:
    """With a given vocabulary, since the driver trains one alone, however large the corpus is."""
    write_corpus(folder, 1)
    prepare(folder)
    shutil.copy(next(folder.glob("out/vocabulary/*/sentencepiece.model")), folder / "given.model")
    write_corpus(folder, millions := 10)
    seconds = []
    for count in 1, 2:
        with cluster(count) as (flag, _):
            seconds.append(prepare(folder, flag, "--set=data.vocab.model=given.model").seconds)
    rate = millions * MILLION / seconds[0]
    return {"one_worker_pairs_per_second": rate, "two_workers_over_one": seconds[0] / seconds[1]}


def memory(folder: Path) -> Results:
    peaks = []
    for millions in 2, 20:
        write_corpus(folder, millions)
        with cluster(2) as (flag, pids):
            driver, *others = prepare(folder, flag, watched=pids).mebibytes
        peaks.append((driver, max(others)))
    (driver, worker), (large_driver, large_worker) = peaks
    return {
        "driver_mebibytes": driver,
        "worker_mebibytes": worker,
        "driver_20m_over_2m": large_driver / driver,
        "worker_20m_over_2m": large_worker / worker,
    }


def manifest(folder: Path) -> Results:
    """The large manifest is made up, and only the shards of its first batch exist."""
    write_corpus(folder, 1, dev_lines=10)  # for each direction
    prepare(folder)
    enlarge(Path(shutil.copytree(folder / "out", folder / "large")), 200, 13_000 * MILLION)
    small, large = (
        min(run(folder, "-c", FIRST_BATCH, f"data.prepared={name}") for _ in range(3))
        for name in ("out", "large")
    )
    return {
        "first_batch_seconds": small.seconds,
        "first_batch_13b_over_1m": large.seconds / small.seconds,
        "after_imports_seconds": float(small.output),
        "after_imports_13b_over_1m": float(large.output) / float(small.output),
        "start_memory_13b_over_1m": large.mebibytes[0] / small.mebibytes[0],
    }


def enlarge(path: Path, directions: int, pairs: int) -> None:
    _, corpus = opened(path)
    [entry], copies = corpus, pairs // directions // MILLION
    counts = {kind: copies * count for kind, count in entry.findings.counts.items()}
    findings = entry.findings.model_copy(update={"counts": type(entry.findings.counts)(counts)})
    entries = [
        entry.model_copy(
            update={
                "direction": entry.direction._replace(source=f"l{i}"),
                "size": copies * entry.size,
                "findings": findings,
                "shards": [(f"{i:012}{k:012}", entry.shards[0][1]) for k in range(copies)],
            }
        )
        for i in range(directions)
    ]
    data = corpus.manifest.data.updated(directions=["xx-en"])
    [dev] = corpus.held_out
    entries += [dev.model_copy(update={"direction": own.direction}) for own in entries]
    corpus.manifest.model_copy(update={"data": data, "entries": entries}).write(store_at(path))
    config, corpus = opened(path)
    rows, format = TrainingRows(config, corpus, new_vocabulary(corpus)), corpus.manifest.row_format
    rows_R2L = format.decode([np.load(min(path.glob("rows/*"))).tobytes()])
    for _, name, row in map(rows.locate, range(64)):
        (path / name).write_bytes(format.encode(np.resize(rows_R2L, (row + 1, 2, 256)), name))


def waiting(folder: Path) -> Results:
    """From a bucket on loopback. The step is a pause, and the first batch is not counted."""
    write_corpus(folder, 1)
    prepare(folder)
    with Store() as bucket:
        os.environ.update(bucket.environment)
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        for path in filter(Path.is_file, folder.glob("out/**/*")):
            bucket.put(f"gs://runs/{path.relative_to(folder)}", path.read_bytes())
        bucket.latency, steps = LATENCY_SECONDS, 60
        config, corpus = opened("gs://runs/out")
        rows = TrainingRows(config, corpus, new_vocabulary(corpus))
        bucket.served.clear()
        batches = rows.batches(np.arange(own := config.data.batch_rows // HOSTS), 0, steps + 1)
        next(batches)
        start, waited = time.perf_counter(), 0.0
        for _ in range(steps):
            time.sleep(STEP_SECONDS)
            asked = time.perf_counter()
            next(batches)
            waited += time.perf_counter() - asked
        seconds = time.perf_counter() - start
        bucket.shutdown()
    trained = (steps + 1) * own
    size = trained * corpus.manifest.row_format.record.itemsize
    return {
        "waiting_share": waited / seconds,
        "requests_per_row": len(bucket.served) / trained,
        "bytes_read_over_trained": sum(count for _, count in bucket.served) / size,
    }


def opened(path: Path | str) -> tuple[Config, Prepared]:
    config = with_prepared(load_config("paper/moe_2048e_36l", [f"data.prepared={path}"]), False)
    return config, Prepared.open(config.data)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main() -> None:
    measures = {own.__name__: own for own in (speed, workers, memory, manifest, waiting)}
    results: Results = {}
    for name in [word for word in sys.argv[1:] if word != "--json"] or measures:
        with tempfile.TemporaryDirectory() as folder:
            results |= measures[name](Path(folder))
    if "--json" in sys.argv:
        print(json.dumps(results, indent=2))
    else:
        print("\n".join(f"{name:<30} {value:,.4f}" for name, value in results.items()))


if __name__ == "__main__":
    main()
