"""What 100 steps on news do to a model of image captions, by learning rate. Dev sets only.

  python benchmarks/fine_tuning.py --parent=runs/captions --ntrex=NTREX-128/

The parent translates de-en and en-de, and its dev set must be at hand.
"""

import argparse
import tempfile
from pathlib import Path

import gshard_moe
from gshard_moe.runs.record import Record

DIVISORS = (1, 20, 50, 100, 300)
FILES = {"de": "newstest2019-ref.deu.txt", "en": "newstest2019-src.eng.txt"}
DEV_LINES = 200
COLUMNS = ("dev_loss", "parent_dev_bleu/de-en", "parent_dev_bleu/en-de")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parent", required=True)
    parser.add_argument("--ntrex", required=True, type=Path)
    flags = parser.parse_args()
    parent = Record.open(flags.parent)
    peak = parent.config.train.optimizer.learning_rate
    with tempfile.TemporaryDirectory() as scratch:
        for language, name in FILES.items():
            lines = (flags.ntrex / name).read_bytes().splitlines(keepends=True)
            Path(scratch, f"train.{language}").write_bytes(b"".join(lines[:-DEV_LINES]))
            Path(scratch, f"dev.{language}").write_bytes(b"".join(lines[-DEV_LINES:]))
        news = [f"data.{split}={scratch}/{split}.{{lang}}" for split in ("train", "dev")]
        news += ["data.directions=de-en", "train.steps=100", "train.optimizer.warmup_steps=10"]
        news += ["train.eval_every=100"]
        print("rate", *COLUMNS, sep="\t")
        for divisor in DIVISORS:
            config = parent.config_with([*news, f"train.optimizer.learning_rate={peak / divisor}"])
            run = Path(scratch, str(divisor))
            with gshard_moe.Trainer(config, run, init_from=parent) as trainer:
                if divisor == DIVISORS[0]:
                    show("before", trainer.validate())
                while trainer.step < config.train.steps:
                    trainer.start_step()
                show(f"1/{divisor}", trainer.validate())


def show(name: str, scores: dict[str, float]) -> None:
    print(name, *(f"{scores[key]:.2f}" for key in COLUMNS), sep="\t", flush=True)


if __name__ == "__main__":
    main()
