"""Reading what earlier releases stored. Only this module knows their formats.

Each function takes what a file holds, and returns what today's code would have written.
`c5eb914` is the first release, and `ffb4b15` the second.
"""

import contextlib
import copy
import math
import tempfile
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from gshard_moe.storage import paths

Tree = dict[str, Any]

# The value of each key in a run that lacks it. A run that began with one keeps it on resuming.
OLD_DEFAULTS = {
    "model.dtype": "float32",
    "model.fused_attention": False,
    "data.normalize": False,
    "data.join_files": True,
}

_SECTIONS = {"seed", "model", "sharding", "data", "train", "decode", "eval"}
_OCDBT_INDEX, _OCDBT_PART = "manifest.ocdbt", "ocdbt.process_"


def is_written_by_us(tree: Tree) -> bool:
    """Whether a config lists every key of its day, as that of a run or of `clean` does."""
    if tree.keys() != _SECTIONS or not isinstance(tree["model"], dict):
        return False
    return {"head_size", "moe_every", "remat", "routing"} <= tree["model"].keys()


def config(tree: Tree) -> Tree:
    """Any config file. Before `decode.verbatim`, `false` in these two keys was only the default."""
    if not is_written_by_us(tree) or "verbatim" in tree["decode"]:
        return tree
    return tree | {"decode": tree["decode"] | {"split_sentences": True, "keep_symbols": True}}


def run_config(tree: Tree) -> Tree:
    """A run's own config, with the old value of each key that it lacks."""
    tree = copy.deepcopy(config(tree))
    for key, value in OLD_DEFAULTS.items():
        section, name = key.split(".")
        tree.setdefault(section, {}).setdefault(name, value)
    return tree


def history(lines: list[Tree] | None, info: Tree, tree: Tree) -> list[Tree]:
    """c5eb914 kept none, and its `run.json` and config describe only the latest start."""
    if lines is not None:
        return lines
    has_trained = "mesh" in info
    is_whole_text = has_trained and "origin" not in info
    size = sum(info["directions"].values())
    text = {"split": "train", "source": "data.train", "lines": size, "digest": None}
    line = {
        "time": None,
        "command": "train" if has_trained else info.get("origin", {}).get("command"),
        "from_step": 0,
        "to_step": tree["train"]["steps"] if has_trained else 0,
        "changed": {},
        "sources": [text] if is_whole_text else [],
        "devices": None,
        **{key: info.get(key) for key in ("versions", "mesh", "processes", "origin")},
        "dev_digest": "unknown",
        "inferred": True,
        "config": tree,
    }
    return [line]


def has_saved(
    info: Tree, last_start: Tree, checkpoints: epath.Path, metrics: Callable[[], Sequence[Tree]]
) -> bool:
    """c5eb914 did not record its saves. One that a kill cut short leaves a draft."""
    if "has_checkpoint" in info or not last_start.get("inferred"):
        return info.get("has_checkpoint", False)
    if checkpoints.exists() and any(checkpoints.iterdir()):
        return False
    train = last_start["config"]["train"]
    first_save = min(train["checkpoint_every"], train["steps"])
    return any(line["step"] >= first_save for line in metrics())


def vocabulary(index: Tree, was_fine_tuned: bool) -> Tree:
    """Nothing tells whether an earlier fine-tuning met letters without a piece, so it may have."""
    return {"normalizes": False, "is_tuned_on_bytes": was_fine_tuned, "inner_marks": {}} | index


def scores(stored: Tree) -> Tree:
    """A checkpoint's dev scores. c5eb914 stored only the directions of what they measured."""
    directions = sorted(name for name in stored if name.startswith("dev_bleu/"))
    return {"measured": {"digest": str(directions)}} | stored


def previous_checkpoint(noted: Tree, step: int, intervals: Sequence[int]) -> int:
    """The step of the save before this one. Neither release noted it."""
    return noted.get("previous", max((step - 1) // n * n for n in intervals if n))


def progress(
    noted: Tree,
    steps: Sequence[int],
    metrics: Sequence[Tree],
    *,
    batch_rows: int,
    corpus_rows: int,
    ceiling: Callable[[float], float],
) -> Tree:
    """What the run had seen at the last of `steps`. c5eb914 noted none, but its metrics imply it.

    `batch_rows` is that of the first start, and `ceiling` gives the loss that counts as diverged.
    """
    if noted:
        return noted
    lines = [line for line in metrics if line["step"] <= steps[-1]]
    tokens, before = 0.0, 0
    for line in lines:
        if line.get("tokens_per_second") and line.get("step_seconds"):
            tokens += line["tokens_per_second"] * line["step_seconds"] * (line["step"] - before)
            before = line["step"]
    rows = steps[-1] * batch_rows
    seen = {"rows": rows, "tokens": round(tokens), "epochs": rows / corpus_rows}

    losses = {line["step"]: line["loss"] for line in lines if line.get("loss")}
    level = min(losses.values(), default=math.inf)
    low = [step for step, loss in losses.items() if loss <= ceiling(level)]
    if not losses or max(losses) in low:
        return {"seen": seen, "doubt": {}}
    last_sound = max((step for step in steps if step <= max(low)), default=None)
    return {"seen": seen, "doubt": {"last_sound": last_sound, "level": level}}


def sweep(result: Tree) -> Tree:
    """c5eb914 compared only expert counts, at equal FLOPs and with one seed."""
    runs = []
    for run in result["runs"]:
        count = run["num_experts"]
        label = f"{count} experts" if count > 1 else "dense"
        runs.append({"label": label, "step": result["steps"], "groups": {}, "seeds": [run]} | run)
    return {"equal": "flops", "seeds": 1, "vary": None} | result | {"runs": runs}


@contextlib.contextmanager
def merged_store(folder: epath.Path) -> Iterator[epath.Path]:
    """A checkpoint's arrays, with the stores of its processes merged into one.

    c5eb914 left them apart wherever the path held square brackets. They are merged in a stand-in.
    """
    if paths.is_remote(folder) or (folder / _OCDBT_INDEX).exists():
        yield folder
        return
    import tensorstore

    context = tensorstore.Context()  # only stores that share one can share their files

    def opened(path: str) -> tensorstore.KvStore:
        spec = {"driver": "ocdbt", "base": f"file://{urllib.parse.quote(path)}/"}
        return tensorstore.KvStore.open(spec, context=context).result()

    with tempfile.TemporaryDirectory() as stand_in:
        whole = opened(stand_in)
        with tensorstore.Transaction(atomic=True) as transaction:
            for path in folder.iterdir():
                if path.name != "d":  # the lost index's own files
                    Path(stand_in, path.name).symlink_to(path)
                if path.name.startswith(_OCDBT_PART):
                    part = opened(f"{stand_in}/{path.name}")
                    part.experimental_copy_range_to(whole.with_transaction(transaction)).result()
        yield paths.as_path(stand_in)
