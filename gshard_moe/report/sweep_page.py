"""The report of a sweep's folder, with a section for each set that the sweep was scored on."""

import json
from typing import Any

from etils import epath

from gshard_moe.errors import UserError
from gshard_moe.evaluation.groups import common_means
from gshard_moe.report import charts
from gshard_moe.report.race import mean_curve, overtaking
from gshard_moe.report.rendering import write_page
from gshard_moe.runs.folder import RunFolder

_COSTS = {"hours": "time", "flops": "FLOPs"}


def is_sweep(folder: epath.Path) -> bool:
    return not RunFolder(folder).started() and bool(_results(folder))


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
        sweep = {"equal": "flops", "seeds": 1, "vary": None} | json.loads(path.read_bytes())
        baseline, *others = runs = sweep["runs"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Repeat the `sweep` command to write it.") from None
    for run in runs:
        count = run["num_experts"]  # the first release stored no label, step, groups or seeds
        run.setdefault("label", f"{count} experts" if count > 1 else "dense")
        run.setdefault("step", sweep["steps"])
        run.setdefault("groups", {})
        names = [epath.Path(seed["workdir"]).name for seed in run.get("seeds", [run])]
        run["curve"] = mean_curve([RunFolder(folder / name) for name in names])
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
    """From the final scores, as in the table. The curves are of other text and other steps."""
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
    sizes = {name: entry["train_pairs"] for name, entry in runs[0]["directions"].items()}
    return {
        "plots": {
            f"Dev BLEU against {title}": charts.race(curves, cost, title)
            for cost, title in (("hours", "hours"), ("flops", "FLOPs"))
            if curves
        },
        "means": common_means(runs),
        "directions": {
            name: [run["directions"][name] for run in runs]
            for name in sorted(sizes, key=lambda name: -sizes[name])
        },
    }
