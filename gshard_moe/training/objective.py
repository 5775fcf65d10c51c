"""What training minimises, and the objectives by name."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
from jax.sharding import Mesh

from gshard_moe.config import TrainConfig
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.models import Model
from gshard_moe.plugins import Registry
from gshard_moe.routing import RouterStats

Batch = Mapping[str, jax.Array]


class Term(NamedTuple):
    """A part of the loss, as a sum over real tokens, so that microbatches add up exactly.

    It is divided by the whole batch's real tokens on its `side`, and logged before it is weighted.
    """

    total: jax.Array
    weight: float = 1.0
    side: Literal["source", "target"] = "target"


class Outcome(NamedTuple):
    """An objective's terms by name, and the routers' statistics that the model returned."""

    terms: Mapping[str, Term]
    routers: Mapping[str, RouterStats]


class Objective(abc.ABC):
    """The loss, apart from the routers' own, which the trainer adds.

    A subclass takes `train.objective_options` as further keyword arguments.
    """

    def __init__(self, config: TrainConfig) -> None:
        self.config = config

    def load_frozen(self, vocabulary: Vocabulary, mesh: Mesh) -> Any:
        """A tree of arrays or modules that is neither trained nor saved, such as a teacher."""
        return None

    def first_weights(self, weights: Any, frozen: Any) -> Any:
        """The weights with which a new run starts, given random ones. They keep their shardings."""
        return weights

    @abc.abstractmethod
    def __call__(self, model: Model, batch: Batch, key_B: jax.Array, frozen: Any) -> Outcome:
        """Runs the model on one microbatch. `key_B` has a random key for each row."""


OBJECTIVES: Registry[type[Objective]] = Registry("objective")


def register_objective(name: str) -> Callable[[type[Objective]], type[Objective]]:
    """A class decorator, after which `train.objective` can name the class."""
    return OBJECTIVES.register(name)


@register_objective("cross_entropy")
class CrossEntropy(Objective):
    """The targets' cross-entropy, with `train.label_smoothing`."""

    def __call__(self, model: Model, batch: Batch, key_B: jax.Array, frozen: Any) -> Outcome:
        y_BLM, routers = model(batch, key_B)
        real_BL = batch["target_segment"] > 0
        smoothing = self.config.label_smoothing
        total = model.embedding.cross_entropy(y_BLM, batch["target"], real_BL, smoothing)
        return Outcome({"cross_entropy": Term(total)}, routers)
