"""One very small language model, so that the tests that train it share a compiled step."""

import json

import gshard_moe
from tests.commands import metrics

SMALL = [
    "model={width: 16, hidden: 16, decoder_layers: 1, moe_every: 1, dtype: float32}",
    "model.routing.group_size=32",
    "data={batch_rows: 8, row_length: 32}",
    "train={steps: 12, log_every: 2, checkpoint_every: 5, eval_every: 4, eval_sentences: 4}",
]


def small(*overrides):
    return gshard_moe.load_config("tiny_lm", [*SMALL, *overrides])


def losses(folder):
    return {line["step"]: line["loss"] for line in metrics(folder)}


def saved(folder):
    names = [path.name for path in (folder / "checkpoints").iterdir()]
    return sorted(int(name) for name in names if not name.startswith(("diverged", "damaged")))


def history(folder):
    return [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]
