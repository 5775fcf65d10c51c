"""The objective with which a student learns a teacher's distribution over each next token."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from gshard_moe.config import TrainConfig
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import UserError
from gshard_moe.kernels.divergence import divergence_sum
from gshard_moe.layers.weights import split_weights
from gshard_moe.models import Model
from gshard_moe.runs.model import TrainedModel
from gshard_moe.sharding.layout import in_part
from gshard_moe.training.objective import Batch, Objective, Outcome, Term, register_objective

log = logging.getLogger(__name__)


@register_objective("distillation")
class Distillation(Objective):
    """`weight` of the loss is the divergence from the teacher, and the rest is cross-entropy.

    Both distributions are softened by `temperature` (Hinton et al. 2015). With `inherit`, the
    student starts with each of the teacher's weights that fits it (Fedus et al. 2022).
    """

    def __init__(
        self,
        config: TrainConfig,
        teacher: str,
        step: int | str = "latest",
        weight: float = 0.25,
        temperature: float = 1.0,
        inherit: bool = True,
    ) -> None:
        super().__init__(config)
        are_numbers = all(isinstance(x, int | float) for x in (weight, temperature))
        if not (are_numbers and 0 <= weight <= 1 and temperature > 0):
            raise UserError(
                "In train.objective_options, weight is from 0 to 1 and temperature is above 0; "
                f"got {weight!r} and {temperature!r}."
            )
        if not isinstance(inherit, bool):
            raise UserError(f"train.objective_options.inherit is true or false; got {inherit!r}.")
        self.inherit = inherit
        self.teacher, self.step, self.weight, self.temperature = teacher, step, weight, temperature
        self._needs_languages = False

    def load_frozen(self, vocabulary: Vocabulary, mesh: Mesh) -> Model:
        teacher = TrainedModel.load(self.teacher, self.step, mesh)
        if teacher.vocabulary.digest != vocabulary.digest:
            raise UserError("The student needs the teacher's vocabulary. `distill` sees to that.")
        self._needs_languages = bool(teacher.config.model.routing.languages)
        return teacher.module()

    def first_weights(self, weights: Any, frozen: Model) -> Any:
        if not self.inherit:
            return weights
        theirs = dict(jax.tree.leaves_with_path(split_weights(frozen)[1]))
        copied = []

        def first(path: Any, own: jax.Array) -> jax.Array:
            if path not in theirs or theirs[path].shape != own.shape:
                return own
            copied.append(own.size)
            # A copy, as each step overwrites the student's weights.
            return jax.jit(jnp.copy, out_shardings=own.sharding)(theirs[path])

        weights = jax.tree.map_with_path(first, weights)
        log.info("The student starts with %s of the teacher's parameters", f"{sum(copied):,}")
        return weights

    def __call__(self, model: Model, batch: Batch, key_B: jax.Array, frozen: Model) -> Outcome:
        if self._needs_languages and "target_language" not in batch:
            raise UserError("The student needs the teacher's model.routing.languages.")
        y_BLM, routers = model(batch, key_B)
        teacher_BLM, _ = frozen(batch)  # without keys, it has no dropout and drops no token
        real_BL = batch["target_segment"] > 0
        student = model.embedding.factors(y_BLM, self.temperature)
        teacher = frozen.embedding.factors(teacher_BLM, self.temperature)
        with in_part("embeddings"):
            divergence = divergence_sum(student, teacher, real_BL, model.embedding.vocab_size)

        smoothing = self.config.label_smoothing
        entropy = model.embedding.cross_entropy(y_BLM, batch["target"], real_BL, smoothing)
        # The square keeps the size of the gradient the same at every temperature.
        weight = self.weight * self.temperature**2
        terms = {
            "cross_entropy": Term(entropy, 1 - self.weight),
            "divergence": Term(divergence, weight),
        }
        return Outcome(terms, routers)
