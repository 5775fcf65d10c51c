"""The best model for each budget, dense and with experts, and what the experts gain."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.optimize

from gshard_moe.experiments.ladder import Ladder, Point, Rung
from gshard_moe.experiments.scaling_law import Fit, Law, Runs, Text
from gshard_moe.models import VocabSizes
from gshard_moe.models.sizes import active_size, idle_parameters, step_flops

LARGEST_MULTIPLIER = 100.0  # which stands for any beyond it
_MULTIPLIERS = np.geomspace(1 / LARGEST_MULTIPLIER, LARGEST_MULTIPLIER, 93)
_REACH = 2  # how many times narrower or wider than the ladder a model's speed is still trusted


class Models(NamedTuple):
    """M models to choose from, and what a token of training costs each."""

    rungs: Sequence[Rung]
    size_M: np.ndarray
    flops_M: np.ndarray
    seconds_M: np.ndarray
    decoding_speed_M: np.ndarray  # NaN if it is unknown
    step_tokens: float = 1

    @classmethod
    def timed(
        cls, ladder: Ladder, vocab: VocabSizes, step_seconds: Mapping[Rung, float], tokens: float
    ) -> Self:
        """`step_seconds` is for the ladder's batch, which holds so many real `tokens`."""
        configs = [ladder.config(rung, 1) for rung in step_seconds]
        return cls(
            rungs=list(step_seconds),
            size_M=np.array([active_size(config.model) for config in configs], float),
            flops_M=np.array([step_flops(config, vocab) for config in configs], float) / tokens,
            seconds_M=np.array([*step_seconds.values()]) / tokens,
            step_tokens=tokens,
            decoding_speed_M=np.full(len(configs), np.nan),
        )

    def losses(self, law: Law, text: Text, tokens_M: np.ndarray) -> np.ndarray:
        """The tokens may have leading axes."""
        experts_M = np.array([rung.experts for rung in self.rungs])
        return law.loss(Runs(self.size_M, experts_M, tokens_M), text)


def near_the_ladder(
    ladder: Ladder, vocab: VocabSizes, points: Sequence[Point], is_sparse: bool
) -> Models:
    """One family on the ladder's machine. The speed of a size that was not trained is fitted."""
    own = [point for point in points if (point["experts"] > 1) == is_sparse]
    last = {Rung(point["experts"], point["width"]): point for point in own}
    widths, counts = [rung.width for rung in last], sorted({rung.experts for rung in last})
    rungs = [
        Rung(experts, width)
        for experts in counts
        for width in ladder.widths(experts)
        if min(widths) / _REACH <= width <= max(widths) * _REACH
    ]

    def work(rung: Rung) -> list[float]:
        """A step has a fixed cost, one for its products, and one for its idle experts."""
        config = ladder.config(rung, 1)
        return [1, step_flops(config, vocab), idle_parameters(config.model)]

    def fitted(measured: Mapping[Rung, float]) -> dict[Rung, float]:
        relative_N3 = np.array([work(rung) for rung in measured]) / [[x] for x in measured.values()]
        unit_3 = np.maximum(relative_N3.max(0), 1e-30)
        cost_3 = scipy.optimize.nnls(relative_N3 / unit_3, np.ones(len(measured)))[0] / unit_3
        return {rung: measured.get(rung, float(cost_3 @ work(rung))) for rung in rungs}

    step_seconds = fitted({rung: x["seconds"] / x["steps"] for rung, x in last.items()})
    tokens = sum(x["tokens"] for x in own) / sum(x["steps"] for x in own)
    models = Models.timed(ladder, vocab, step_seconds, tokens)
    if not all(point["decoding_speed"] for point in last.values()):
        return models
    pace = fitted({rung: 1 / point["decoding_speed"] for rung, point in last.items()})
    return models._replace(decoding_speed_M=1 / np.array([*pace.values()]))


class Frontiers(NamedTuple):
    fit: Fit
    text: Text
    dense: Models
    sparse: Models

    def best_losses(self, models: Models, seconds_T: np.ndarray) -> np.ndarray:
        tokens_TM = seconds_T[:, None] / models.seconds_M
        return models.losses(self.fit.law, self.text, tokens_TM).min(1)

    def estimate(self, of_law: Callable[[Law], float]) -> dict[str, Any]:
        """A `value`, and its 95% `interval`."""
        values = [of_law(law) for law in self.fit.resampled]
        interval = np.percentile(values, [2.5, 97.5]).tolist()
        return {"value": float(of_law(self.fit.law)), "interval": interval}

    def gains(self, seconds: float) -> dict[str, Any]:
        """Of the best model with experts for this time, over the best dense ones."""
        sparse, dense, text = self.sparse, self.dense, self.text
        tokens_M = seconds / sparse.seconds_M

        def best(law: Law) -> tuple[int, float]:
            loss_M = sparse.losses(law, text, tokens_M)
            return int(loss_M.argmin()), loss_M.min()

        def in_time(law: Law) -> float:
            return self._multiplier(law, best(law)[1], seconds / dense.seconds_M)

        def in_flops(law: Law) -> float:
            i, loss = best(law)
            return self._multiplier(law, loss, tokens_M[i] * sparse.flops_M[i] / dense.flops_M)

        def at_equal_speed(law: Law) -> float:
            i, loss = best(law)
            least = min(sparse.decoding_speed_M[i], dense.decoding_speed_M.max())
            loss_M = dense.losses(law, text, seconds / dense.seconds_M)
            return loss_M[dense.decoding_speed_M >= least].min() - loss

        has_speeds = not math.isnan(sparse.decoding_speed_M.sum() + dense.decoding_speed_M.sum())
        return {
            "multiplier": self.estimate(in_time),
            "flops_multiplier": self.estimate(in_flops),
            "gain_at_equal_decoding_speed": self.estimate(at_equal_speed) if has_speeds else None,
        }

    def _multiplier(self, law: Law, loss: float, tokens_M: np.ndarray) -> float:
        """How many times these tokens the best dense model needs to reach `loss`."""
        loss_T = self.dense.losses(law, self.text, _MULTIPLIERS[:, None] * tokens_M).min(1)
        if loss_T[-1] > loss:
            return LARGEST_MULTIPLIER
        return float(np.exp(np.interp(-loss, -loss_T, np.log(_MULTIPLIERS))))
