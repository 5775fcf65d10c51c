"""Multi30k de-en, from raw text to a checkpoint with 38 BLEU on val: Eole's time over ours.

Subword training, start-up and compilation count, with empty caches. Scoring does not.
"""

import argparse
import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sacrebleu

import eole_peer
import timing

# The fastest changes to the preset multi30k that we found. So short a run gains nothing by experts.
OVERRIDES = (
    "model={architecture: llama, width: 64, heads: 2, kv_heads: 2, tie_output: false}",
    "model={num_experts: 1, activation: relu, hidden: 192, expert_hidden: 192, dropout: 0}",
    "data.vocab={size: 4000, target_size: 2000}",
    "train={steps: 640, label_smoothing: 0.15, checkpoint_every: 580, eval_every: 0}",
    "train.optimizer={learning_rate: 0.025, warmup_steps: 1, weight_decay: 0.15, clip_norm: 0.1}",
    "train.optimizer={base_width: 64}",
    "decode={beam_size: 5, length_penalty: 1.1, no_repeat_ngram: 3}",
)
GOAL = 38.0
FILES = "train.de", "train.en", "val.de", "val.en"


class Ours:
    """The command line, as a user runs it."""

    def __init__(self, text: Path, folder: Path) -> None:
        self._text, self._run = text, folder / "run"
        self._variables = os.environ | {"GSHARD_MOE_CACHE": str(folder / "cache")}
        self._variables.pop("JAX_COMPILATION_CACHE_DIR", None)
        self.settings = {"config": "multi30k", "set": OVERRIDES}

    def train(self) -> None:
        data = (
            "data.directions=[de-en]",
            f"data.train={self._text}/train.{{lang}}",
            "data.dev=[]",
            "data.test=[]",
        )
        flags = [f"--set={setting}" for setting in (*data, *OVERRIDES)]
        self._command("train", "--config=multi30k", *flags)

    def checkpoints(self) -> list[Path]:
        found = (self._run / "checkpoints").iterdir()
        return sorted((p for p in found if p.name.isdecimal()), key=lambda p: int(p.name))

    def translate(self, checkpoint: Path) -> list[str]:
        flags = f"--step={checkpoint.name}", f"--input={self._text / 'val.de'}"
        return self._command("translate", *flags).splitlines()

    def _command(self, *arguments: str) -> str:
        command = [sys.executable, "-m", "gshard_moe", *arguments, f"--workdir={self._run}"]
        return subprocess.check_output(command, env=self._variables, encoding="utf-8")


def completed(checkpoint: Path) -> float:
    """When its last file was written, or its folder renamed into place."""
    return max(path.stat().st_ctime for path in (checkpoint, *checkpoint.rglob("*")))


def time_to_goal(
    name: str, toolkit: Ours | eole_peer.Eole, references: list[str]
) -> tuple[float, float]:
    """The seconds until the first checkpoint that reaches the goal, and its BLEU."""
    print(f"Timing {name}", file=sys.stderr)
    start = time.time()  # the clock of the files' times
    toolkit.train()
    seconds = {path: completed(path) - start for path in toolkit.checkpoints()}
    best = 0.0
    for checkpoint, elapsed in seconds.items():
        bleu = sacrebleu.corpus_bleu(toolkit.translate(checkpoint), [references]).score
        print(f"{name}, {checkpoint.name}: {bleu:.2f} BLEU after {elapsed:.1f} s", file=sys.stderr)
        if bleu >= GOAL:
            return elapsed, bleu
        best = max(best, bleu)
    sys.exit(f"{name}: no checkpoint reaches {GOAL} BLEU; the best has {best:.2f}. Train longer.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    corpora = os.environ.get("GSHARD_MOE_TEST_DATA")
    help = "the folder with {train,val}.{de,en}.gz; by default $GSHARD_MOE_TEST_DATA/multi30k"
    default = corpora and Path(corpora, "multi30k")
    parser.add_argument("--text", type=Path, default=default, required=not corpora, help=help)
    help = "the folder of Eole's virtual environment, made if need be; by default a temporary one"
    parser.add_argument("--environment", type=Path, help=help)
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    arguments = parser.parse_args()
    for name in FILES:
        if not (arguments.text / f"{name}.gz").is_file():
            parser.error(f"{arguments.text} has no {name}.gz")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    seconds, bleu = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for name in FILES:
            packed = (arguments.text / f"{name}.gz").read_bytes()
            (scratch / name).write_bytes(gzip.decompress(packed))
        references = (scratch / "val.en").read_text("utf-8").splitlines()
        environment = (arguments.environment or scratch / "environment").absolute()
        eole_peer.install(environment)
        toolkits = {
            "ours": Ours(scratch, scratch / "ours"),
            "Eole": eole_peer.Eole(environment, scratch, scratch / "eole"),
        }
        for name, toolkit in toolkits.items():
            seconds[name], bleu[name] = time_to_goal(name, toolkit, references)
    timing.report(
        {name: [elapsed] for name, elapsed in seconds.items()},
        {"peer_over_ours": seconds["Eole"] / seconds["ours"]},
        bleu=bleu,
        settings={name: toolkit.settings for name, toolkit in toolkits.items()},
    )


if __name__ == "__main__":
    main()
