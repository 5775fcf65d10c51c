"""Dev loss, and for a translation model BLEU and any other metrics, during training."""

import statistics
from collections.abc import Mapping
from typing import Any

import jax

from gshard_moe.cluster.processes import on_leader
from gshard_moe.decoding import Translator
from gshard_moe.evaluation.held_out import HeldOut, Translations
from gshard_moe.evaluation.likelihood import Likelihood
from gshard_moe.evaluation.summary import shown, title
from gshard_moe.hardware.cpu import return_freed_memory
from gshard_moe.runs.model import TrainedModel

_SETS = {"": "dev", "parent_": "parent's dev"}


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
            texts = held_out.translate(self._translator)
            # A user's metric may differ between hosts, which must all stop at the same step.
            found |= on_leader(lambda: self._metrics(held_out, texts, found["loss"]))
        return found

    def _metrics(self, held_out: HeldOut, texts: Translations, loss: float) -> dict[str, float]:
        """Unless BLEU ranks the checkpoints, `criterion` does, and larger is better."""
        config, signed = self._model.config.eval, {"loss": -loss}
        found: dict[str, float] = {}
        measured = held_out.measured(texts, config.computed())
        for name in config.computed():
            by_direction = {f"{name}/{d}": own[name].score for d, own in measured.items()}
            found |= {name: statistics.fmean(by_direction.values()), **by_direction}
            signed[name] = found[name] * next(iter(measured.values()))[name].scorer.sign
        return found if config.best == "bleu" else found | {"criterion": signed[config.best]}


def _alias(x: jax.Array) -> jax.Array:
    """Another object for the same memory."""
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)


def described(scores: Mapping[str, float]) -> str:
    """The dev scores as the console shows them."""
    parts = []
    for key, score in scores.items():
        owner, is_dev, name = key.partition("dev_")
        if is_dev and owner in _SETS and "/" not in name and name != "criterion":
            figure = f"{score:.3f}" if name == "loss" else shown(name, score)
            parts.append(f"{_SETS[owner]} {title(name)} {figure}")
    return "  ".join(parts)
