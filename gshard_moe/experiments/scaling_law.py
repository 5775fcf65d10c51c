"""Dev loss as a function of a model's size, its experts and the tokens that it has read.

    loss = floor + (size_cost / size ** size_power + token_cost / tokens ** token_power) ** coupling

With a coupling below 1, a larger model gains more from further tokens (Kaplan et al. 2020).
Experts multiply the size, with returns that level off (Clark et al. 2022), and may change the cost
of too few tokens (Ludziejewski et al. 2025). Repeated tokens count for less each time, as do
parameters beyond what the corpus can use (Muennighoff et al. 2023).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

_RESAMPLES = 200
_LEAST_NOISE = 0.001  # of a loss, as a share of it


class Text(NamedTuple):
    """The training text of D directions."""

    tokens_D: np.ndarray
    share_D: np.ndarray  # of the tokens that training draws

    def worth(self, tokens: Any, repeats: float) -> np.ndarray:
        """How many fresh tokens would teach as much as these, some of which are repeats."""
        drawn = np.multiply.outer(tokens, self.share_D)
        return _diminished(drawn, self.tokens_D, repeats).sum(-1)


class Runs(NamedTuple):
    """Arrays that broadcast together."""

    size: Any  # the parameters that multiply a token, without the embeddings
    experts: Any
    tokens: Any


class Law(NamedTuple):
    floor: float
    size_cost: float  # at a million parameters
    size_power: float
    token_cost: float  # at a hundred million tokens
    token_power: float
    expert_power: float  # with which experts multiply the size
    expert_token_power: float  # with which they multiply the cost of too few tokens
    most_experts: float  # that any number of them is worth
    repeats: float  # the epochs that all repeats of a text are worth together
    tokens_per_parameter: float  # beyond which parameters are as repeats
    coupling: float = 1.0

    def loss(self, runs: Runs, text: Text) -> np.ndarray:
        experts = runs.experts * self.most_experts / (runs.experts + self.most_experts - 1)
        usable = text.tokens_D.sum() / self.tokens_per_parameter
        size = _diminished(runs.size * experts**self.expert_power, usable, _PARAMETER_REPEATS)
        tokens = text.worth(runs.tokens, self.repeats)
        of_size = self.size_cost * (size / 1e6) ** -self.size_power
        of_tokens = self.token_cost * (tokens / 1e8) ** -self.token_power
        of_tokens = of_tokens * experts**self.expert_token_power
        return self.floor + (of_size + of_tokens) ** self.coupling


_PARAMETER_REPEATS = 5.3  # Muennighoff et al.'s, as are the priors of 15 and 20 below

# A short ladder cannot settle eleven numbers, so each has a weak prior: a centre and a deviation.
# The deviation is of the logarithm, but for the experts' powers, which may be negative.
_CENTRE = Law(1.0, 0.5, 0.35, 0.5, 0.4, 0.2, 0.0, 128.0, 15.0, 20.0, 1.0)
_SPREAD = Law(1.0, 2.0, 0.5, 2.0, 0.5, 0.3, 0.1, 0.7, 0.7, 1.5, 0.7)
_IS_LOG_P = np.array([not name.startswith("expert_") for name in Law._fields])


class Fit(NamedTuple):
    law: Law
    resampled: Sequence[Law]
    error: float  # the root mean square, as a share of the loss


def fit_law(runs: Runs, loss_N: np.ndarray, text: Text) -> Fit:
    """Fits by least squares, and again to a bootstrap of the residuals.

    Each resample also draws the priors anew, so intervals are wide where the runs say nothing.
    """
    spread_P, centre_P = np.array(_SPREAD), np.array(_CENTRE)
    centre_P[_IS_LOG_P] = np.log(centre_P[_IS_LOG_P])

    def predicted(x_P: np.ndarray) -> np.ndarray:
        return np.log(_law(x_P).loss(runs, text))

    def solve(target_N: np.ndarray, prior_P: np.ndarray, start_P: np.ndarray, noise: float) -> Any:
        def residuals(x_P: np.ndarray) -> np.ndarray:
            return np.append((predicted(x_P) - target_N) / noise, (x_P - prior_P) / spread_P)

        bounds = centre_P - 5 * spread_P, centre_P + 5 * spread_P
        return scipy.optimize.least_squares(residuals, start_P, bounds=bounds, x_scale=spread_P)

    x_P, noise, count = centre_P, 0.01, len(loss_N)
    for _ in range(3):  # as the noise weighs the runs against the priors
        found = solve(np.log(loss_N), centre_P, x_P, noise)
        x_P, error_N = found.x, np.log(loss_N) - predicted(found.x)
        # The fit has taken up some of the noise: as much as the trace of its hat matrix.
        taken = np.sum(np.linalg.qr(found.jac)[0][:count] ** 2)
        noise_N = error_N * np.sqrt(count / max(count - taken, 1))
        noise = max(_root_mean_square(noise_N), _LEAST_NOISE)

    random, resampled = np.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        target_N = predicted(x_P) + random.choice(noise_N, count)
        resampled.append(_law(solve(target_N, random.normal(centre_P, spread_P), x_P, noise).x))
    return Fit(_law(x_P), resampled, _root_mean_square(error_N))


def _law(x_P: np.ndarray) -> Law:
    return Law(*np.where(_IS_LOG_P, np.exp(x_P), x_P).tolist())


def _diminished(amount: Any, fresh: Any, repeats: float) -> np.ndarray:
    """The worth of an `amount`, of which all beyond `fresh` is a repeat."""
    excess = np.maximum(amount / fresh - 1, 0)
    return np.minimum(amount, fresh) - fresh * repeats * np.expm1(-excess / repeats)


def _root_mean_square(x_N: np.ndarray) -> float:
    return float(np.sqrt(np.mean(x_N**2)))
