"""Distillation: a student also learns the distribution that a frozen teacher predicts.

gshard-moe train --config=tiny --workdir=runs/teacher
gshard-moe train --plugin=examples/own_objective.py --config=tiny --workdir=runs/student \
    --num_experts=1 --set train.objective=distill --set train.objective_options.teacher=runs/teacher
"""

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

import gshard_moe
from gshard_moe.config import TrainConfig
from gshard_moe.models import Model
from gshard_moe.training import Batch, Objective, Outcome, Term, Vocabulary


@gshard_moe.register_objective("distill")
class Distill(Objective):
    def __init__(self, config: TrainConfig, teacher: str, weight: float = 0.5) -> None:
        super().__init__(config)
        self.teacher = teacher
        self.weight = weight

    def load_frozen(self, vocabulary: Vocabulary, mesh: Mesh) -> Model:
        teacher = gshard_moe.TrainedModel.load(self.teacher, mesh=mesh)
        if teacher.vocabulary.digest != vocabulary.digest:
            raise gshard_moe.UserError("The student needs the teacher's vocabulary.")
        if teacher.config.model.routing.languages:
            raise gshard_moe.UserError("This example cannot tell a teacher's router the languages.")
        return teacher.module()

    def __call__(self, model: Model, batch: Batch, key_B: jax.Array, frozen: Model) -> Outcome:
        y_BLM, routers = model(batch, key_B)
        real_BL = batch["target_segment"] > 0
        smoothing = self.config.label_smoothing
        entropy = model.embedding.cross_entropy(y_BLM, batch["target"], real_BL, smoothing)

        teacher_BLM, _ = frozen(batch)  # without keys, it has no dropout
        student_BLV = jax.nn.log_softmax(model.embedding.logits(y_BLM))
        teacher_BLV = jax.nn.log_softmax(frozen.embedding.logits(teacher_BLM))
        divergence_BL = optax.losses.kl_divergence_with_log_targets(student_BLV, teacher_BLV)
        terms = {
            "cross_entropy": Term(entropy, weight=1 - self.weight),
            "divergence": Term(jnp.sum(divergence_BL, where=real_BL), weight=self.weight),
        }
        return Outcome(terms, routers)
