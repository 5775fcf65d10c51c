"""The tables and the page of what `scale` found."""

import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from gshard_moe.config.parsing import format_duration
from gshard_moe.errors import UserError
from gshard_moe.report import drawing
from gshard_moe.report.tables import INTERVAL, Table
from gshard_moe.runs.record import SCALE

_GAINS = {
    "multiplier": ("multiplier", ".2f"),
    "flops_multiplier": ("in FLOPs", ".2f"),
    "gain_at_equal_decoding_speed": ("loss saved at equal decoding speed", "+.3f"),
}


def scale_report(folder: epath.Path) -> dict[str, Any]:
    """Writes the page, and returns its path and its data."""
    try:
        result = json.loads((folder / SCALE).read_bytes())
        tables = scale_tables(result)
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / SCALE} is damaged. Repeat `scale` to write it.") from None
    plots = {
        "The frontiers: the best dev loss for each time": drawing.frontiers(result),
        "Dev loss against width, for each budget": drawing.ladder(result["points"]),
    }
    values = {"name": folder.name, "tables": tables, "plots": plots, "notes": result["notes"]}
    path = drawing.write_page(folder, "scale.html", values | {"headline": headline(result)})
    return {"report": str(path), **result}


def headline(result: Mapping[str, Any]) -> str:
    target = result["target"]
    best, place = target["recommended"], target["topology"] or "the ladder's machine"
    kind = f"with {best['experts']} experts" if best["experts"] > 1 else "without experts"
    time = format_duration(target["seconds"])
    return f"For {time} on {place}, train a model of width {best['width']} {kind}."


def scale_tables(result: Mapping[str, Any]) -> dict[str, Table]:
    target, budgets = result["target"], result["budgets"]
    time = format_duration(target["seconds"])
    gains = {key: form for key, form in _GAINS.items() if budgets[0][key]}
    sizes, saved = ["experts", "width"], 1 - target["schedule_ratio"]
    saving = f", whose loss was {saved:.1%} below that of the ladder's wsd" if saved else ""

    def size(entry: Mapping[str, Any]) -> list[str]:
        return [str(entry["experts"]) if entry["experts"] > 1 else "dense", str(entry["width"])]

    def measured(point: Mapping[str, Any]) -> list[str]:
        bleu = "" if point["dev_bleu"] is None else f"{point['dev_bleu']:.2f}"
        counts = f"{point['steps']:,}", f"{point['tokens']:,}"
        losses = f"{point['dev_loss']:.3f}", f"{point['fitted_loss']:.3f}"
        return [format_duration(point["budget"]), *size(point), *counts, *losses, bleu]

    def gained(label: str, entry: Mapping[str, Any]) -> list[str]:
        return [label, *(x for key, (_, form) in gains.items() for x in _cells(entry[key], form))]

    def predicted(entry: Mapping[str, Any]) -> list[str]:
        counts = f"{entry['tokens']:,}", f"{entry['epochs']:.1f}"
        return [*size(entry), *counts, *_cells(entry["loss"], ".3f")]

    columns = ["budget", *sizes, "steps", "tokens", "dev loss", "fitted", "dev BLEU"]
    by_budget = [[x for x in result["points"] if x["budget"] == own["seconds"]] for own in budgets]
    return {
        "ladder": Table("The ladder", columns, [list(map(measured, own)) for own in by_budget]),
        "frontiers": Table(
            "The frontiers: the best run for each budget",
            columns,
            [[measured(own[family]) for own in budgets] for family in ("dense", "experts")],
        ),
        "multipliers": Table(
            "What experts gain over the best dense model, by the fitted law",
            ["budget", *(x for title, _ in gains.values() for x in (title, INTERVAL))],
            [
                [gained(format_duration(own["seconds"]), own) for own in budgets],
                [gained(f"{time} {target['topology'] or ''}".strip(), target)],
            ],
        ),
        "target": Table(
            f"Predictions for {time}, with the schedule {target['schedule']}{saving}",
            [*sizes, "tokens", "epochs", "dev loss", INTERVAL],
            [[predicted(target["dense"]), predicted(target["experts"])]],
        ),
    }


def _cells(estimate: Mapping[str, Any] | None, form: str) -> list[str]:
    if not estimate:
        return ["", ""]
    low, high = estimate["interval"]
    return [f"{estimate['value']:{form}}", f"{low:{form}} to {high:{form}}"]
