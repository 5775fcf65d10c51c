"""Dev loss, and for a translation model BLEU, during training."""

import statistics
from collections.abc import Mapping
from typing import Any

import jax

from gshard_moe.decoding import Translator
from gshard_moe.evaluation.held_out import HeldOut
from gshard_moe.evaluation.likelihood import Likelihood
from gshard_moe.hardware.cpu import return_freed_memory
from gshard_moe.runs.model import TrainedModel


class Validation:
    def __init__(self, sets: Mapping[str, HeldOut], model: TrainedModel) -> None:
        self._sets = sets
        self._model, self._likelihood = model, Likelihood(model)
        self._translator = Translator(model) if model.config.translates else None

    def __call__(self, weights: Any) -> dict[str, float]:
        # Decoding keeps a packed copy for as long as these objects live. The next step needs room.
        self._model.weights = jax.tree.map(_alias, weights)
        try:
            return {
                f"{name}_{key}": value
                for name, held_out in self._sets.items()
                for key, value in self._scores(held_out).items()
            }
        finally:
            self._model.weights = None
            return_freed_memory()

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


def _alias(x: jax.Array) -> jax.Array:
    """Another object for the same memory."""
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)


def described(scores: Mapping[str, float]) -> str:
    """The dev scores as the console shows them."""
    forms = {"dev_loss": "dev loss {:.3f}", "dev_bleu": "dev BLEU {:.2f}"}
    forms |= {f"parent_{key}": f"parent's {form}" for key, form in forms.items()}
    return "  ".join(form.format(scores[key]) for key, form in forms.items() if key in scores)
