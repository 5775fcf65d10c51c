"""Dev loss, and for a translation model BLEU, during training."""

from collections.abc import Mapping
from typing import Any

from gshard_moe.decoding import Translator
from gshard_moe.evaluation.held_out import HeldOut, mean_bleu
from gshard_moe.evaluation.likelihood import Likelihood
from gshard_moe.runs.trained import TrainedModel


class Validation:
    def __init__(self, dev: HeldOut, model: TrainedModel, parent: HeldOut | None = None) -> None:
        """`parent` is the dev set of the run that this one was fine-tuned from."""
        self._sets = {"dev": dev} | ({"parent_dev": parent} if parent else {})
        self._model, self._likelihood = model, Likelihood(model)
        self._translator = Translator(model) if model.config.model.encoder_layers else None

    def __call__(self, weights: Any) -> dict[str, float]:
        self._model.weights = weights
        return {
            f"{name}_{key}": value
            for name, held_out in self._sets.items()
            for key, value in self._scores(held_out).items()
        }

    def _scores(self, held_out: HeldOut) -> dict[str, float]:
        sums = self._likelihood.by_direction(held_out.lines)
        nats, tokens = map(sum, zip(*sums.values(), strict=True))
        found = {"loss": nats / tokens}
        found |= {f"loss/{d}": nats / tokens for d, (nats, tokens) in sums.items()}
        if self._translator:
            scores = held_out.score(held_out.translate(self._translator))
            found["bleu"] = mean_bleu(scores)
            found |= {f"bleu/{d}": score.bleu for d, score in scores.items()}
        return found


def described(scores: Mapping[str, float]) -> str:
    """As the console shows them."""
    forms = {"dev_loss": "dev loss {:.3f}", "dev_bleu": "dev BLEU {:.2f}"}
    forms |= {f"parent_{key}": f"parent's {form}" for key, form in forms.items()}
    return "  ".join(form.format(scores[key]) for key, form in forms.items() if key in scores)
