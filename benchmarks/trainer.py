"""The `train` command on a real corpus: packing, input waits, step time and start-up.

Usage: trainer.py 'FOLDER/train.{pair}.{lang}.gz' [--json]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import timing
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.data.prepared.stream import TrainingRows
from gshard_moe.data.tokenizers.vocabulary import build_vocabulary
from gshard_moe.preparation.rows import with_rows
from ours import OurStep
from shapes import COMMON, SHAPES, shape


def train(overrides: list[str]) -> tuple[float, list[dict[str, float]]]:
    """Seconds until the first step is logged, and the metrics after a few more."""
    flags = [f"--set={text}" for text in [*COMMON, *SHAPES["small"], *overrides]]
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "gshard_moe", "train", "--config=tiny", f"--workdir={folder}", *flags]
        start, first = time.perf_counter(), None
        with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as run:
            for line in run.stderr:
                first = first or (line.startswith("step ") and time.perf_counter() - start)
        assert run.returncode == 0, line
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
        return first, [json.loads(line) for line in lines[3:]]


def main() -> None:
    overrides = [
        f"data.train={sys.argv[1]}",
        "data.directions=xx-en",
        "train={steps: 20, log_every: 1}",
    ]
    config = shape("small", *overrides)
    corpus = training_corpus(config.data)
    vocabulary = build_vocabulary(config.data, corpus)
    rows = TrainingRows(config, with_rows(corpus, vocabulary, {}), vocabulary)
    batch = rows.load(np.arange(3200))
    real = [
        (batch[f"{side}_segment"] > 0).reshape(100, -1).mean(1) for side in ("source", "target")
    ]

    step, seconds, lines = OurStep(config), {"benchmark": [], "train": []}, []
    for _ in range(2):
        start_up, found = train(overrides)
        lines += found
        seconds["train"] += [line["step_seconds"] for line in found]
        seconds["benchmark"] += timing.alternate({"step": step}, len(found))["step"]
    ratios = {
        "real_tokens_on_fuller_side": float(np.maximum(*real).mean()),
        "input_wait_fraction": statistics.fmean(line["input_wait_fraction"] for line in lines),
        "train_over_benchmark": timing.ratio(seconds, "train", "benchmark"),
    }
    timing.report(seconds, ratios, second_start_seconds=start_up)


if __name__ == "__main__":
    main()
