"""Gains over a baseline, with intervals from a paired bootstrap (Koehn 2004).

They cover the choice of test sentences, and with several seeds the luck of training too.
"""

from typing import Any

import numpy as np

from gshard_moe.data.batching.tokenizing import hashes
from gshard_moe.evaluation.held_out import HeldOut, Measurements

_RESAMPLES = 1000
_SEED_DRAWS = 100  # for each resample, as few seeds give long tails

Samples = dict[tuple[str, str], np.ndarray]  # by metric and direction


def resampled(held_out: HeldOut, measurements: Measurements) -> Samples:
    """The scores on test sets drawn with replacement: the same for every system."""
    found = {}
    for direction, lines in held_out.lines.items():
        # Directions with the same references get the same draws, as their luck is shared.
        random = np.random.default_rng(hashes([line[1] for line in lines]))
        times_RN = random.multinomial(len(lines), np.full(len(lines), 1 / len(lines)), _RESAMPLES)
        for metric, measured in measurements[direction].items():
            found[metric, str(direction)] = measured.resampled(times_RN)
    return found


def add_gains(
    entry: dict[str, Any],
    samples: Samples,
    baseline: dict[str, Any],
    baseline_samples: Samples,
    by_seed: Samples | None = None,
) -> None:
    """Gives each mean and each direction of `entry` its `gains`, by metric.

    Each is a `gain` and its 95% `interval`, and BLEU's also stand in the entry itself.
    If the scores are means over seeds, `by_seed` has each direction's gain under each seed.
    """
    own, other = entry["directions"], baseline["directions"]
    metrics = dict.fromkeys(key[0] for key in samples if key in baseline_samples)

    def gain_in(metric: str, names: list[str]) -> dict[str, Any]:
        keys = [(metric, name) for name in names]
        gain_R = np.mean([samples[key] - baseline_samples[key] for key in keys], axis=0)
        if by_seed:
            gain_R = gain_R + _seed_errors(np.mean([by_seed[key] for key in keys], axis=0))
        return {
            "gain": float(np.mean([own[name][metric] - other[name][metric] for name in names])),
            "interval": np.percentile(gain_R, [2.5, 97.5]).tolist(),
        }

    def gain(names: list[str]) -> dict[str, Any]:
        gains = {metric: gain_in(metric, names) for metric in metrics}
        return gains["bleu"] | {"gains": gains}

    entry |= gain(list(own))
    for key, means in ("tier", entry["tiers"]), ("group", entry["groups"]):
        for label, scores in means.items():
            scores |= gain([name for name in own if own[name][key] == label])
    for name, scores in own.items():
        scores |= gain([name])


def _seed_errors(gain_N: np.ndarray) -> np.ndarray:
    """Draws of the error of their mean, by Student's t. Resampling a few seeds would hide it."""
    if len(gain_N) == 1:
        return np.zeros((1, 1))
    t_DR = np.random.default_rng(0).standard_t(len(gain_N) - 1, (_SEED_DRAWS, _RESAMPLES))
    return t_DR * gain_N.std(ddof=1) / len(gain_N) ** 0.5
