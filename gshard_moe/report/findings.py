"""Saying in words what is wrong with a run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

FAULTS = {
    "copied": "copy their source",
    "empty": "are empty",
    "wrong_script": "are in the wrong script",
}

_DEAD_LOAD = 0.02  # of an even load
_COLLAPSED_LOAD = 0.25  # of an even load, for all but the busiest experts together
_ENOUGH_CHOICES = 25  # for each expert, on average, to call one dead
_MOST_DROPPED, _MOST_FAULTY, _MOST_NAMED = 0.1, 0.05, 12


def about_routers(loads: Mapping[str, np.ndarray], top_k: int) -> Iterator[str]:
    """`loads` has each layer's choices by [direction, expert]."""
    for layer, load_DE in loads.items():
        load_E = load_DE.sum(0)
        E, busiest = len(load_E), np.sort(load_E)[-top_k:].sum() / load_E.sum()
        if load_E.mean() < _ENOUGH_CHOICES:
            yield f"{layer}: there is too little text to judge the load on {E} experts."
            continue
        if 1 - busiest < _COLLAPSED_LOAD * (1 - top_k / E):
            yield (
                f"{layer}: the router has collapsed. {busiest:.0%} of the choices go to {top_k} of "
                f"{E} experts. Raise model.routing.balance_weight, or lower the learning rate."
            )
        if dead := np.flatnonzero(load_E < _DEAD_LOAD * load_E.mean()).tolist():
            yield (
                f"{layer}: {len(dead)} of {E} experts are dead ({_some(dead)}). They get under "
                f"{_DEAD_LOAD:.0%} of an even load, and `resize` can prune them."
            )


def about_training(lines: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if lines and (dropped := lines[-1]["dropped_fraction"] or 0) > _MOST_DROPPED:
        yield (
            f"At the last logged step, {dropped:.0%} of the choices found their expert full. "
            "Raise model.routing.capacity_factor or model.routing.group_size."
        )


def about_output(directions: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for fault, text in FAULTS.items():
        if names := [name for name, entry in directions.items() if entry[fault] > _MOST_FAULTY]:
            yield f"Over {_MOST_FAULTY:.0%} of the translations {text} in {_some(names)}."


def _some(items: Sequence[Any]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(map(str, items[:_MOST_NAMED])) + more
