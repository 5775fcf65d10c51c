"""Dev loss, and for a translation model BLEU, during training."""

import statistics
from collections.abc import Mapping
from typing import Any

from gshard_moe.decoding import Translator
from gshard_moe.evaluation.held_out import HeldOut
from gshard_moe.evaluation.likelihood import Likelihood
from gshard_moe.runs.model import TrainedModel


class Validation:
    def __init__(self, sets: Mapping[str, HeldOut], model: TrainedModel) -> None:
        self._sets = sets
        self._model, self._likelihood = model, Likelihood(model)
        self._translator = Translator(model) if model.config.model.encoder_layers else None

    def __call__(self, weights: Any) -> dict[str, float]:
        self._model.weights = weights
        try:
            return {
                f"{name}_{key}": value
                for name, held_out in self._sets.items()
                for key, value in self._scores(held_out).items()
            }
        finally:
            self._model.weights = None  # which frees the copy that decoding made of them

    def _scores(self, held_out: HeldOut) -> dict[str, float]:
        sums = self._likelihood.by_direction(held_out.lines)
        nats, tokens = map(sum, zip(*sums.values(), strict=True))
        found = {"loss": nats / tokens}
        found |= {f"loss/{d}": nats / tokens for d, (nats, tokens) in sums.items()}
        if self._translator:
            scores = held_out.bleu(held_out.translate(self._translator))
            found["bleu"] = statistics.fmean(scores.values())
            found |= {f"bleu/{d}": bleu for d, bleu in scores.items()}
        return found


def described(scores: Mapping[str, float]) -> str:
    """The dev scores as the console shows them."""
    forms = {"dev_loss": "dev loss {:.3f}", "dev_bleu": "dev BLEU {:.2f}"}
    forms |= {f"parent_{key}": f"parent's {form}" for key, form in forms.items()}
    return "  ".join(form.format(scores[key]) for key, form in forms.items() if key in scores)
