"""Dev loss, and for a translation model BLEU, during training."""

from typing import Any

from gshard_moe.decoding import Translator
from gshard_moe.evaluation.held_out import HeldOut, mean_bleu
from gshard_moe.evaluation.likelihood import Likelihood
from gshard_moe.runs.trained import TrainedModel


class Validation:
    def __init__(self, dev: HeldOut, model: TrainedModel) -> None:
        self._dev, self._model, self._likelihood = dev, model, Likelihood(model)
        self._translator = Translator(model) if model.config.model.encoder_layers else None

    def __call__(self, weights: Any) -> dict[str, float]:
        self._model.weights = weights
        sums = self._likelihood.by_direction(self._dev.lines)
        nats, tokens = map(sum, zip(*sums.values(), strict=True))
        found = {"dev_loss": nats / tokens}
        found |= {f"dev_loss/{d}": nats / tokens for d, (nats, tokens) in sums.items()}
        if self._translator:
            scores = self._dev.score(self._dev.translate(self._translator))
            found["dev_bleu"] = mean_bleu(scores)
            found |= {f"dev_bleu/{d}": score.bleu for d, score in scores.items()}
        return found
