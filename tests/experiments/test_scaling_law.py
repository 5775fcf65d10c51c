"""The fit, on losses drawn from a law that is known."""

import itertools

import numpy as np
import pytest

from gshard_moe.experiments import scaling_law
from gshard_moe.experiments.frontiers import Frontiers, Models
from gshard_moe.experiments.ladder import Rung
from gshard_moe.experiments.scaling_law import Fit, Law, Runs, Text, fit_law

TEXT = Text(np.array([3e7, 2e6]), np.array([0.7, 0.3]))


def true_loss(size, experts, tokens):
    """Written out apart from the product, with numbers that are not its priors."""
    worth = 0
    for fresh, share in zip(*TEXT, strict=True):
        epochs = share * tokens / fresh
        worth += fresh * (epochs if epochs < 1 else 1 + 8 * (1 - np.exp((1 - epochs) / 8)))
    levelled = 1 / (1 / (experts - 1 + 1 / (1 - 1 / 64)) + 1 / 64)
    return 1.4 + 0.3 * (size * levelled**0.3 / 1e6) ** -0.45 + 0.4 * (worth / 1e8) ** -0.3


def drawn(noise, seed):
    shapes = itertools.product([6e4, 1.2e5, 2.5e5, 5e5], [1, 8, 32], [1, 2, 4, 8])
    rows = [(size, experts, time * 3e9 / size**0.5) for size, experts, time in shapes]
    luck_N = np.random.default_rng(seed).normal(1, noise, len(rows))
    return Runs(*np.transpose(rows)), np.array([true_loss(*row) for row in rows]) * luck_N


def test_without_noise_the_law_is_found():
    law, _, error = fit_law(*drawn(0, 0), TEXT)
    found = law.size_power, law.token_power, law.expert_power, law.floor
    assert found == pytest.approx((0.45, 0.3, 0.3, 1.4), rel=0.15) and error < 0.001


def test_predictions_are_close_and_the_bootstrap_knows_their_error(monkeypatch):
    beyond = Runs(np.array([1e6, 5e5]), np.array([1, 32]), np.array([1e8, 2e8]))
    truth_2 = np.array([true_loss(*run) for run in zip(*beyond, strict=True)])
    resampled = fit_law(*drawn(0.004, 0), TEXT).resampled
    spread_2 = np.std([law.loss(beyond, TEXT) for law in resampled], 0)

    monkeypatch.setattr(scaling_law, "_RESAMPLES", 0)
    laws = [fit_law(*drawn(0.004, seed), TEXT).law for seed in range(40)]
    error_N2 = np.array([law.loss(beyond, TEXT) for law in laws]) - truth_2
    assert np.abs(error_N2 / truth_2).max() < 0.015
    assert spread_2 == pytest.approx(np.sqrt(np.mean(error_N2**2, 0)), rel=0.35)


def test_multipliers_where_experts_only_save_tokens():
    # 16 experts halve the cost of too few tokens, as 4 times the tokens would.
    law = Law(1, 0.5, 0.3, 0.5, 0.5, 0, -0.25, 1e12, 15, 1e-9)
    text = Text(np.array([1e15]), np.ones(1))

    def models(experts, seconds, speed):
        return Models([Rung(experts, 64)], *np.array([[1e6], [6e6], [seconds], [speed]]))

    frontiers = Frontiers(Fit(law, [law], 0), text, models(1, 1e-5, 9), models(16, 1.6e-5, 8))
    gains = {name: found["value"] for name, found in frontiers.gains(1000).items()}
    saved = 0.5 - 0.5 * 1.6**0.5 / 2
    expected = {"multiplier": 4 / 1.6, "flops_multiplier": 4, "gain_at_equal_decoding_speed": saved}
    assert gains == pytest.approx(expected, rel=0.002)
