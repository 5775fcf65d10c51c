"""The best learning rate at widths of 32 and 128, with muP and without it, on Multi30k de-en.

Each search starts at the best rate of the narrow model, and moves by factors of 2 until the dev
loss rises on both sides. The best rate is the lowest point of a parabola through those three.
"""

import argparse
import functools
import logging
import math
import sys
import tempfile
from pathlib import Path

import gshard_moe
import timing
from gshard_moe.experiments.ladder import at_width
from gshard_moe.hardware.cpu import keep_freed_memory
from gshard_moe.runs.record import Record

NARROW, WIDE = 32, 128
OVERRIDES = (
    f"model={{width: {NARROW}, heads: 2, kv_heads: null, hidden: 64, expert_hidden: 32}}",
    "model={moe_every: 1, dropout: 0, routing: {capacity_factor: null, second_expert: all}}",
    "data={directions: [de-en], test: [], vocab: {size: 4000, target_size: 2000}}",
    "train={steps: 400, eval_every: 400, optimizer: {warmup_steps: 50, weight_decay: 0}}",
    "decode={beam_size: 1, max_length: 1}",  # only the loss counts
)


@functools.cache
def dev_loss(text: Path, optimizer: str, width: int, has_mup: bool, rate: float) -> float:
    data = f"data.train={text}/train.{{lang}}.gz", f"data.dev={text}/val.{{lang}}.gz"
    base = NARROW if has_mup else width
    settings = f"train.optimizer={{name: {optimizer}, learning_rate: {rate}, base_width: {base}}}"
    config = gshard_moe.load_config("multi30k", [*data, *OVERRIDES, settings])
    with tempfile.TemporaryDirectory() as folder:
        gshard_moe.train(config.updated(model=at_width(config.model, width)), folder)
        loss = Record.open(folder).metrics()[-1]["dev_loss"]
    print(f"{optimizer}, width {width}, base {base}, rate {rate:.3g}: {loss:.3f}", file=sys.stderr)
    return loss


def best_rate(text: Path, optimizer: str, width: int, has_mup: bool, rate: float) -> float:
    while True:
        rates = rate / 2, rate, rate * 2
        below, here, above = (dev_loss(text, optimizer, width, has_mup, own) for own in rates)
        if here <= min(below, above):
            return rate * 2 ** ((below - above) / (below - 2 * here + above) / 2)
        rate = rates[0] if below < above else rates[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--text", type=Path, required=True, help="has {train,val}.{de,en}.gz")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    text = parser.parse_args().text.absolute()
    keep_freed_memory()
    logging.disable(logging.WARNING)  # each run would repeat them
    ratios, rates = {}, {}
    for optimizer in "adamw", "muon":
        rates[optimizer] = narrow = best_rate(text, optimizer, NARROW, True, 2**-6)
        start = 2.0 ** round(math.log2(narrow))
        for name, has_mup in ("mup", True), ("without", False):
            wide = best_rate(text, optimizer, WIDE, has_mup, start)
            ratios[f"{optimizer}_{name}_wide_over_narrow"] = wide / narrow
    timing.report({}, ratios, best_narrow_rates=rates)


if __name__ == "__main__":
    main()
