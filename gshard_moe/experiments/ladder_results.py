"""What `scale` says of a ladder: its law, its frontiers, its advice and its doubts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from gshard_moe.config import Config
from gshard_moe.errors import RunError
from gshard_moe.experiments.frontiers import Frontiers, near_the_ladder
from gshard_moe.experiments.ladder import Ladder, Point, Rung, read_points
from gshard_moe.experiments.recommendation import recommend
from gshard_moe.experiments.scaling_law import Runs, Text, fit_law
from gshard_moe.models import VocabSizes
from gshard_moe.models.sizes import active_size
from gshard_moe.planning.topology import Topology

_CURVE_POINTS = 40
_POOR_FIT = 0.02


def analyse(
    ladder: Ladder,
    folder: epath.Path,
    sizes: Mapping[str, Any],
    target: float,
    topology: Topology | None,
) -> tuple[dict[str, Any], dict[str, Config]]:
    """The result, and the configs to write. `sizes` has those of the text and the vocabulary."""
    points, failed = _finished_points(ladder, folder)
    text = Text(np.array(sizes["tokens"]), np.array(sizes["shares"]))
    vocab = VocabSizes(*sizes["vocabulary"])
    for point in points:
        config = ladder.config(Rung(point["experts"], point["width"]), point["budget"])
        point["size"] = active_size(config.model)

    def column(key: str) -> np.ndarray:
        return np.array([point[key] for point in points], float)

    runs = Runs(*map(column, Runs._fields))
    fit = fit_law(runs, column("dev_loss"), text)
    for point, loss in zip(points, fit.law.loss(runs, text).tolist(), strict=True):
        point["fitted_loss"] = loss
    families = (near_the_ladder(ladder, vocab, points, own) for own in (False, True))
    frontiers = Frontiers(fit, text, *families)
    advice, configs = recommend(ladder, frontiers, points, target, topology, vocab)
    longest = ladder.budgets[-1] if topology else max(ladder.budgets[-1], target)
    seconds_T = np.geomspace(ladder.budgets[0], longest, _CURVE_POINTS)
    result = {
        "budgets": [_at_budget(frontiers, points, budget) for budget in ladder.budgets],
        "target": advice,
        "notes": [*advice.pop("notes"), *failed, *_doubts(ladder, points, fit.error)],
        "law": fit.law._asdict(),
        "fit_error": fit.error,
        "points": points,
        "frontiers": {
            "seconds": seconds_T.tolist(),
            "dense": frontiers.best_losses(frontiers.dense, seconds_T).tolist(),
            "experts": frontiers.best_losses(frontiers.sparse, seconds_T).tolist(),
        },
    }
    return result, configs


def _finished_points(ladder: Ladder, folder: epath.Path) -> tuple[list[Point], list[str]]:
    """Those of the complete rungs, and a note for each rung that has failed."""
    points, failed = [], []
    for rung, own in sorted(read_points(ladder, folder).items()):
        if ladder.is_complete(own):
            points += [point for point in own if "failure" not in point]
            if why := own[-1].get("failure"):
                failed.append(f"{rung.name} is left out, wholly or in part. {why}")
    reached = {(point["experts"] > 1, point["budget"]) for point in points}
    if len(reached) < 2 * len(ladder.budgets):
        raise RunError(f"Too many runs of the ladder have failed. {failed[0]}")
    return points, failed


def _best(points: Sequence[Point], budget: float, is_sparse: bool) -> Point:
    own = [x for x in points if x["budget"] == budget and (x["experts"] > 1) == is_sparse]
    return min(own, key=lambda point: point["dev_loss"])


def _at_budget(frontiers: Frontiers, points: Sequence[Point], budget: float) -> dict[str, Any]:
    best = {"dense": _best(points, budget, False), "experts": _best(points, budget, True)}
    return {"seconds": budget, **best, **frontiers.gains(budget)}


def _doubts(ladder: Ladder, points: Sequence[Point], error: float) -> list[str]:
    """What makes the ladder itself hard to trust."""
    found = []
    if error > _POOR_FIT:
        found.append(f"The law misses the runs by {error:.1%}, so trust it less. Train for longer.")
    if len(devices := sorted({point["devices"] for point in points})) > 1:
        found.append(f"The runs had unlike devices, so their times do not compare: {devices}.")
    for is_sparse, name in (False, "without experts"), (True, "with experts"):
        config = ladder.family(1 + is_sparse)
        best = [_best(points, budget, is_sparse) for budget in ladder.budgets]
        widths = ladder.widths(1 + is_sparse)
        if {widths[0], widths[-1]} & {point["width"] for point in best}:
            found.append(f"The best width {name} is at the ladder's limit. Change model.width.")
        if best[0]["steps"] < 2 * config.train.optimizer.warmup_steps:
            found.append(
                f"The shortest runs {name} are mostly warm-up. Raise --budgets, or lower "
                "train.optimizer.warmup_steps."
            )
    return found
