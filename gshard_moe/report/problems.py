"""Saying in words what is wrong with a run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gshard_moe.config import RoutingConfig
from gshard_moe.errors import first_few

FAULTS = {
    "copied": "copy their source",
    "empty": "are empty",
    "wrong_script": "are in the wrong script",
}

_DEAD_LOAD = 0.02  # of an even load
_COLLAPSED_LOAD = 0.25  # of an even load, for all but the busiest experts together
_MOST_TOKENS = 0.8  # for one expert
_ENOUGH_CHOICES = 25  # for each expert, on average, to call one dead
_MOST_DROPPED, _MOST_FAULTY = 0.1, 0.05


def about_routers(loads: Mapping[str, np.ndarray], routing: RoutingConfig) -> Iterator[str]:
    """`loads` has each layer's choices by [direction, expert]."""
    knob = "balance_weight" if routing.balance == "loss" else "bias_rate"
    for layer, load_DE in loads.items():
        load_E = load_DE.sum(0)
        E = len(load_E)
        if load_E.mean() < _ENOUGH_CHOICES:
            yield f"{layer}: there is too little text to judge the load on {E} experts."
            continue
        if sign := _collapse(load_E / load_E.sum(), routing.top_k):
            yield (
                f"{layer}: the router has collapsed. {sign} Raise model.routing.{knob}, or lower "
                "the learning rate."
            )
        if dead := np.flatnonzero(load_E < _DEAD_LOAD * load_E.mean()).tolist():
            yield (
                f"{layer}: {len(dead)} of {E} experts are dead ({first_few(dead)}). They get under "
                f"{_DEAD_LOAD:.0%} of an even load, and `resize` can prune them."
            )


def about_training(lines: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if lines and (dropped := lines[-1].get("dropped_fraction") or 0) > _MOST_DROPPED:
        yield (
            f"At the last logged step, {dropped:.0%} of the choices found their expert full. "
            "Raise model.routing.capacity_factor or model.routing.group_size."
        )


def about_output(directions: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for fault, text in FAULTS.items():
        if names := [name for name, entry in directions.items() if entry[fault] > _MOST_FAULTY]:
            yield f"Over {_MOST_FAULTY:.0%} of the translations {text} in {first_few(names)}."
    shares = {name: entry["wrong_language"] or 0 for name, entry in directions.items()}
    if names := [name for name, share in shares.items() if share > _MOST_FAULTY]:
        yield (
            f"Over {_MOST_FAULTY:.0%} of the translations are in the wrong language in "
            f"{first_few(names)}."
        )


def _collapse(share_E: np.ndarray, top_k: int) -> str | None:
    E, few = len(share_E), max(top_k, len(share_E) // 4)
    if 1 - (busiest := np.sort(share_E)[-few:].sum()) < _COLLAPSED_LOAD * (1 - few / E):
        return f"{busiest:.0%} of the choices go to {few} of {E} experts."
    if 2 * top_k < E and (tokens := share_E.max() * top_k) > _MOST_TOKENS:
        return f"{tokens:.0%} of the tokens choose expert {share_E.argmax()}."
    return None
