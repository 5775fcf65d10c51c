"""The config to train for a target, and how far to trust it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gshard_moe.config import Config
from gshard_moe.errors import UserError
from gshard_moe.experiments.frontiers import Frontiers, Models
from gshard_moe.experiments.ladder import Ladder, Point, Rung
from gshard_moe.models import VocabSizes
from gshard_moe.planning.ranking import estimated_step
from gshard_moe.planning.topology import Topology

_LEVELS = 14  # of widths above the config's, which is a factor of 128
_UTILISATION = 0.4  # of the peak rate that `plan` assumes. docs/performance.md has the H100's
_MOST_EPOCHS = 40  # beyond which repeats teach nothing (Muennighoff et al. 2023)
_TIE = 0.002  # between two losses, as a share of them
_FAR = 10  # times the tokens or the size of the ladder's largest run
_LEAST_WORTH = 0.5  # of the tokens drawn, as a share of as many fresh ones


def recommend(
    ladder: Ladder,
    frontiers: Frontiers,
    points: Sequence[Point],
    seconds: float,
    topology: Topology | None,
    vocab: VocabSizes,
) -> tuple[dict[str, Any], dict[str, Config]]:
    """What the result says of the target, and the `recommended` and the best `dense` config."""
    if topology:
        dense, sparse = (
            Models.timed(ladder, vocab, _step_seconds(ladder, own, topology), own.step_tokens)
            for own in (frontiers.dense, frontiers.sparse)
        )
        frontiers = frontiers._replace(dense=dense, sparse=sparse)
    ratio = min(ladder.schedule_ratio(points), 1)
    schedule = ladder.own_schedule if ratio < 1 else "wsd"
    best_dense = _best(frontiers, frontiers.dense, seconds, ratio)
    best_sparse = _best(frontiers, frontiers.sparse, seconds, ratio)
    gains = frontiers.gains(seconds)
    if best_dense["is_cut_short"] or best_sparse["is_cut_short"]:  # so time is not what limits them
        gains = dict.fromkeys(gains)
    has_won = best_sparse["loss"]["value"] < (1 - _TIE) * best_dense["loss"]["value"]
    chosen = {"recommended": dict(best_sparse if has_won else best_dense), "dense": best_dense}

    def config(entry: dict[str, Any]) -> Config:
        found = ladder.config(Rung(entry["experts"], entry["width"]), seconds)
        found = found.with_values({"train.optimizer.schedule": schedule})
        if entry["is_cut_short"]:
            found = found.with_values({"train.time": None, "train.epochs": _MOST_EPOCHS})
        return _spread(found, topology) if topology else found

    advice = {
        "seconds": seconds,
        "topology": topology and str(topology),
        "schedule": schedule,
        "schedule_ratio": ratio,
        **chosen,
        "experts": best_sparse,
        **gains,
        "notes": list(_notes(frontiers, points, chosen["recommended"], gains, topology)),
    }
    return advice, {name: config(entry) for name, entry in chosen.items()}


def _spread(config: Config, topology: Topology) -> Config:
    """Each device gets the ladder's whole batch."""
    return config.with_values({"data.batch_rows": config.data.batch_rows * topology.devices})


def _step_seconds(ladder: Ladder, tried: Models, topology: Topology) -> dict[Rung, float]:
    """The time for one batch of the ladder's size, for each model that fits in memory."""
    found = {}
    for experts in sorted({rung.experts for rung in tried.rungs}):
        for width in ladder.widths(experts, _LEVELS):
            config = _spread(ladder.config(Rung(experts, width), 1), topology)
            size, seconds = estimated_step(config, topology, topology.mesh(config))
            if size > topology.device_memory:
                break
            found[Rung(experts, width)] = seconds / _UTILISATION / topology.devices
    if not found:
        raise UserError(f"No width of this model fits on {topology}. `plan` says what to change.")
    return found


def _best(frontiers: Frontiers, models: Models, seconds: float, ratio: float) -> dict[str, Any]:
    """The law is for `wsd`, and the chosen schedule's loss is `ratio` times that."""
    text = frontiers.text
    most_tokens = _MOST_EPOCHS * text.tokens_D.sum()
    tokens_M = np.minimum(seconds / models.seconds_M, most_tokens)
    loss_M = models.losses(frontiers.fit.law, text, tokens_M)
    is_tied_M = loss_M <= (1 + _TIE) * loss_M.min()
    i = min(np.flatnonzero(is_tied_M).tolist(), key=lambda i: (models.size_M[i], loss_M[i]))
    return {
        **models.rungs[i]._asdict(),
        "size": int(models.size_M[i]),
        "tokens": round(tokens_M[i]),
        "epochs": float(tokens_M[i] / text.tokens_D.sum()),
        "seconds": float(tokens_M[i] * models.seconds_M[i]),
        "is_cut_short": bool(tokens_M[i] == most_tokens),
        "loss": frontiers.estimate(lambda law: ratio * models.losses(law, text, tokens_M)[i]),
    }


def _notes(
    frontiers: Frontiers,
    points: Sequence[Point],
    chosen: dict[str, Any],
    gains: dict[str, Any],
    topology: Topology | None,
) -> Iterator[str]:
    if chosen["experts"] == 1:
        yield "Dense is the better choice for this target: experts would gain nothing."
    elif gains["multiplier"] and gains["multiplier"]["interval"][0] <= 1:
        yield "Experts are ahead, but not clearly: the multiplier's interval includes 1."
    worth = frontiers.text.worth(chosen["tokens"], frontiers.fit.law.repeats) / chosen["tokens"]
    is_cut_short = chosen["is_cut_short"]
    if worth < _LEAST_WORTH or is_cut_short:
        ending = " Its config stops there, before the time is up." * is_cut_short
        yield (
            f"The corpus is the limit, so more text would help more than more time. The model "
            f"would read it {chosen['epochs']:.0f} times.{ending}"
        )
    beyond = {key: chosen[key] / max(x[key] for x in points) for key in ("tokens", "size")}
    if beyond["tokens"] * max(beyond["size"], 1) > _FAR:
        yield (
            f"The target is too far beyond the ladder to trust: {beyond['tokens']:.3g} times its "
            f"tokens, at {beyond['size']:.3g} times its size. Add longer --budgets."
        )
    if topology:
        yield (
            f"Times on {topology} are estimates from `plan`, at {_UTILISATION:.0%} of the peak "
            "rate. Each device gets the ladder's whole batch, which the law does not account for."
        )
