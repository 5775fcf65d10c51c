"""The report of a sweep's folder, with a section for each set that the sweep was scored on."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from gshard_moe import migration
from gshard_moe.errors import UserError
from gshard_moe.evaluation.summary import by_size, common_means, gain_rows
from gshard_moe.models import VocabSizes
from gshard_moe.models.sizes import step_flops
from gshard_moe.report import drawing
from gshard_moe.report.drawing import write_page
from gshard_moe.runs.record import Record, seconds_between

_COSTS = {"hours": "time", "flops": "FLOPs"}

Curve = Mapping[str, Sequence[float]]  # "hours", "flops" and "bleu", at each validation


def is_sweep(folder: epath.Path) -> bool:
    return not Record.find(folder) and bool(_results(folder))


def sweep_report(folder: epath.Path) -> dict[str, Any]:
    """Writes the page, and returns its path and its data."""
    sweeps = [_gather(folder, path) for path in _results(folder)]
    sections = [sweep | _drawn(sweep) for sweep in sweeps]
    path = write_page(folder, "sweep.html", {"name": folder.name, "sweeps": sections})
    return {"report": str(path), "sweeps": sweeps}


def _results(folder: epath.Path) -> list[epath.Path]:
    return sorted(folder.glob("sweep.*.json"), key=lambda path: path.name)


def _gather(folder: epath.Path, path: epath.Path) -> dict[str, Any]:
    try:
        sweep = migration.sweep(json.loads(path.read_bytes()))
        baseline, *others = runs = sweep["runs"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Repeat the `sweep` command to write it.") from None
    for run in runs:
        names = [seed["workdir"].rpartition("/")[2] for seed in run["seeds"]]
        run["curve"] = mean_curve([Record.find(folder / name) for name in names])
    for run in others:
        run["overtaking"] = {c: overtaking(run["curve"], baseline["curve"], c) for c in _COSTS}
    sweep["headlines"] = [_headline(run, baseline["label"]) for run in others]
    sweep["verdicts"] = [
        _verdict(run["label"], baseline["label"], cost, **run["overtaking"][cost])
        for run in others
        for cost in _COSTS
    ]
    return sweep


def _headline(run: dict[str, Any], baseline: str) -> str:
    """The verdict by the final scores, as in the table. The curves are of other text and steps."""
    low, high = run["interval"]
    if low > 0:
        finding = f"is ahead of {baseline}"
    elif high < 0:
        finding = f"is behind {baseline}"
    else:
        finding = f"does not differ significantly from {baseline}"
    gain = f"{run['gain']:+.2f} BLEU, with a 95% interval of {low:+.2f} to {high:+.2f}"
    return f"The run with {run['label']} {finding}: {gain}."


def _verdict(own: str, baseline: str, cost: str, verdict: str, at: float | None) -> str:
    spent = ""
    if at is not None:
        time = f"{at:.1f} hours" if at >= 2 else f"{at * 60:.1f} minutes"
        spent = time if cost == "hours" else f"{at:.2g} FLOPs"
    findings = {
        "overtakes": f"overtakes {baseline} after {spent}",
        "always": f"is ahead of {baseline} from the first comparison on, after {spent}",
        "never": f"has no lead over {baseline} where the shorter curve ends",
        "unknown": f"cannot be compared with {baseline}, as their dev scores do not overlap",
    }
    return f"In dev BLEU against {_COSTS[cost]}, the run with {own} {findings[verdict]}."


def _drawn(sweep: dict[str, Any]) -> dict[str, Any]:
    runs = sweep["runs"]
    curves = {run["label"]: run["curve"] for run in runs if run["curve"]["bleu"]}
    return {
        "plots": {
            f"Dev BLEU against {title}": drawing.race(curves, cost, title)
            for cost, title in (("hours", "hours"), ("flops", "FLOPs"))
            if curves
        },
        "means": common_means(runs),
        "gains": gain_rows({run["label"]: run for run in runs}),
        "directions": {
            name: [run["directions"][name] for run in runs] for name in by_size(runs[0])
        },
    }


def mean_curve(runs: Sequence[Record | None]) -> dict[str, list[float]]:
    """The mean over seeds, for as long as all of them trained."""
    rows = [np.mean(own, 0) for own in zip(*map(_points, runs), strict=False)]
    columns = np.reshape(rows, (-1, 3)).T.tolist()
    return dict(zip(("hours", "flops", "bleu"), columns, strict=True))


def overtaking(own: Curve, baseline: Curve, cost: str) -> dict[str, float | str | None]:
    """Compares straight lines between the validations, over the `cost` that both runs reached.

    The `verdict` is `overtakes`, `always` or `never`, or `unknown` if they share no stretch.
    A run overtakes if it is ahead at the end, and `at` is the cost from which it stays ahead.
    """
    if not (own[cost] and baseline[cost]):
        return {"verdict": "unknown", "at": None}
    start, end = max(own[cost][0], baseline[cost][0]), min(own[cost][-1], baseline[cost][-1])
    cost_N = np.unique([x for x in (*own[cost], *baseline[cost]) if start <= x <= end])
    if not cost_N.size:
        return {"verdict": "unknown", "at": None}
    own_N, other_N = (np.interp(cost_N, c[cost], c["bleu"]) for c in (own, baseline))
    lead_N = own_N - other_N
    if lead_N[-1] <= 0:
        return {"verdict": "never", "at": None}
    if lead_N.min() > 0:
        return {"verdict": "always", "at": start}
    last = np.flatnonzero(lead_N <= 0)[-1]
    crossing = np.interp(0, lead_N[last : last + 2], cost_N[last : last + 2])
    return {"verdict": "overtakes", "at": float(crossing)}


def _points(run: Record | None) -> list[tuple[float, float, float]]:
    if not run:  # as when it was deleted to free the disk
        return []
    lines = run.metrics()
    flops = float(step_flops(run.config, VocabSizes(*run.vocabulary.sizes)))
    return [
        (seconds / 3600, line["step"] * flops, line["dev_bleu"])
        for line, seconds in zip(lines, itertools.accumulate(seconds_between(lines)), strict=True)
        if line.get("dev_bleu") is not None
    ]
