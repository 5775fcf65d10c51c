"""The report's account of training: curves, and the starts that are marked on them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gshard_moe.config import Config
from gshard_moe.evaluation.summary import title
from gshard_moe.report import drawing

Line = Mapping[str, Any]
Curves = dict[str, dict[str, dict[str, list[float]]]]  # by title and metric: steps and values

_LABELS = {
    "loss": "training",
    "dev_loss": "dev, unsmoothed",
    "parent_dev_loss": "parent's dev",
    "parent_dev_bleu": "parent's dev",
    "max_load": "busiest expert",
    "min_load": "idlest expert",
}


def curves(config: Config, lines: Sequence[Line]) -> Curves:
    """The curves for which the run logged anything."""
    plots = {
        "Loss": ["loss", "dev_loss", "parent_dev_loss"],
        "Dev BLEU": ["dev_bleu", "parent_dev_bleu"],
    }
    others = config.eval.computed()[1:]
    plots |= {f"Dev {title(name)}": [f"dev_{name}"] for name in others}
    plots |= {"Learning rate": ["learning_rate"], "Tokens a second": ["tokens_per_second"]}
    if config.model.num_experts > 1:
        plots["Load, where 1 is even"] = ["max_load", "min_load"]
        plots["Dropped choices"] = ["dropped_fraction"]
    found: Curves = {}
    for name, keys in plots.items():
        for key in keys:
            if own := [line for line in lines if line.get(key) is not None]:
                points = {"steps": [x["step"] for x in own], "values": [x[key] for x in own]}
                found.setdefault(name, {})[key] = points
    return found


def pictures(found: Curves, starts: Sequence[Line]) -> dict[str, str]:
    steps = sorted({start["from_step"] for start in starts} - {0})
    return {
        name: drawing.curves(
            {_LABELS.get(key, key): points for key, points in series.items()},
            steps,
            percent="dropped_fraction" in series,
        )
        for name, series in found.items()
    }


def starts(history: Sequence[Line]) -> list[dict[str, Any]]:
    """Each line of the history, with `notes` on what it changed."""
    found: list[dict[str, Any]] = []
    sources: dict[tuple[str, str], Line] = {}
    for start in history:
        changed = start["changed"].items()
        notes = [f"{key}: {_shown(old)} → {_shown(new)}" for key, (old, new) in changed]
        if (origin := start.get("origin")) and not found and "workdir" in origin:
            notes.insert(0, f"from step {_shown(origin.get('steps', []))} of {origin['workdir']}")
        if origin and not found and "source" in origin:
            notes.insert(0, f"imported from {origin['source']}")
        for new in start["sources"]:
            old = sources.get((new["split"], new["source"]), new)
            if old["digest"] != new["digest"]:
                notes.append(
                    f"other text in {new['source']}: {old['lines']:,} → {new['lines']:,} lines"
                )
            sources[new["split"], new["source"]] = new
        found.append({**start, "notes": notes})
    return found


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value)) or "none"
    if isinstance(value, dict) and "path" in value:  # a source
        return value["path"] or _shown(list(value["files"].values()))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
