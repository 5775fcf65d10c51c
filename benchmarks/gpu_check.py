"""Checks and times the product on one GPU, in under 10 minutes, and writes one JSON file.

The parity tests, a real run and all compiling go on at once. Then the contenders are timed one
at a time, with nothing else at work on the GPU.

Example, on a CPU:
  python benchmarks/gpu_check.py --small --only=training,layer --timeout=1800
"""

import argparse
import functools
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import gpu_stages
from gpu_report import Record, Report
from gpu_stages import Worker, is_peer

CHECKS = {"kernels": gpu_stages.kernels, "training": gpu_stages.training}
# In the order of timing. The largest come last, when the others have given back their memory.
CONTENDERS = {
    "product": ["xla", "torch"],
    "fine_grained": ["ours", "dense"],
    "decoding": ["ours", "ctranslate2"],
    "layer": [
        "ours",
        "ours_dropless",
        "grouped_mm_compiled",
        "nllb_compiled",
        "grouped_mm",
        "nllb",
    ],
    "lora": ["ours"],
    "step": ["ours", "ours_larger_loss_chunk", "ours_merged_dots", "nllb_compiled", "nllb"],
}
STAGES = [*CHECKS, *CONTENDERS]
PREPARING_SHARE = 0.75  # of the time allowed; the rest is kept for timing


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--output", type=Path, default=Path("runs/gpu-check.json"), metavar="FILE")
    add("--only", default=",".join(STAGES), metavar="STAGES", help="some of %(default)s")
    add("--small", action="store_true", help="a small size, to try the script without a GPU")
    add("--no_peers", action="store_true", help="leave out PyTorch and CTranslate2")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for the timed config")
    add("--timeout", type=float, default=560, metavar="SECONDS", help="for all; %(default)s")
    flags = parser.parse_args()
    flags.only = flags.only.split(",")
    if unknown := set(flags.only) - set(STAGES):
        parser.error(f"no stage is called '{min(unknown)}'; choose from {', '.join(STAGES)}")
    if not flags.small and not shutil.which("nvidia-smi"):
        parser.error("there is no NVIDIA GPU here; --small tries the script on a CPU")
    return flags


def attempt(name: str, work: Callable[[], Record]) -> Record:
    """Its result or its error, so that the other stages go on."""
    start = time.monotonic()
    try:
        record = work()
    except Exception as error:
        record = {"error": f"{type(error).__name__}: {error}"}
    seconds = time.monotonic() - start
    print(f"{name}: {'failed' if 'error' in record else 'done'}, {seconds:.0f} s", file=sys.stderr)
    return {"wall_seconds": seconds, **record}


def run_stages(flags: argparse.Namespace, folder: Path, report: Report) -> None:
    start = time.monotonic()
    ready_by, done_by = start + PREPARING_SHARE * flags.timeout, start + flags.timeout
    workers = {
        f"{stage} {name}": Worker(folder, stage, name, report.settings)
        for stage, names in CONTENDERS.items()
        for name in names
        if stage in flags.only and not (flags.no_peers and is_peer(name))
    }
    tasks = {
        name: functools.partial(check, folder, ready_by)
        for name, check in CHECKS.items()
        if name in flags.only
    }
    for name, worker in workers.items():
        tasks[f"prepare {name}"] = functools.partial(worker.wait_until_ready, ready_by)
    with ThreadPoolExecutor(len(tasks)) as pool:
        names = {pool.submit(attempt, name, task): name for name, task in tasks.items()}
        for future in as_completed(names):
            report.stages[names[future]] = future.result()
            report.write()

    for name, worker in workers.items():
        if "error" in report.stages[f"prepare {name}"]:
            continue
        label = f"time {name}"
        report.stages[label] = attempt(label, functools.partial(worker.measure, done_by))
        for case, record in worker.results().items():
            report.cases.setdefault(case, {})[worker.name] = record
        report.write()


def main() -> int:
    flags = parse_flags()
    report = Report(flags.output, ["trial" if flags.small else "gpu", *flags.set])
    report.write()
    with tempfile.TemporaryDirectory() as folder:
        run_stages(flags, Path(folder), report)
    report.finished = True
    report.write()
    errors = report.errors()
    for name, error in errors.items():
        print(f"\n{name} failed: ...{error[-1000:]}", file=sys.stderr)
    print(*report.table(), sep="\n")
    print(f"Failed: {', '.join(errors) or 'nothing'}. See {flags.output}.")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
