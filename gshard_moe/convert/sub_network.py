"""Cutting out the experts that some languages use, from a model that routes by language.

Letters in names: L a stack's MoE layers, N the languages that are kept, and K their choices.
"""

import logging
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gshard_moe.config import Direction, ModelConfig
from gshard_moe.config.model import StackName
from gshard_moe.convert import expert_weights
from gshard_moe.convert.expert_weights import Layer
from gshard_moe.errors import UserError
from gshard_moe.routing.stacks import routed_by, stack_config
from gshard_moe.runs.model import TrainedModel

log = logging.getLogger(__name__)

_SIDES = {"source_lang": 0, "target_lang": 1}


class _Choices(NamedTuple):
    expert_LNK: np.ndarray
    weight_LNK: np.ndarray


def task_directions(
    model: ModelConfig, languages: Collection[str], trained: Collection[Direction]
) -> list[Direction]:
    """The trained directions whose routes depend on these `languages` alone."""
    sides = [_SIDES[by] for by in routed_by(model).values() if by != "token"]
    if not sides:
        raise UserError(
            "Give --num_experts. Only a model that was trained with model.routing.by=source_lang "
            "or target_lang has an exact part for some languages."
        )
    return [d for d in trained if all(d[side] in languages for side in sides)]


class SubNetwork:
    """A stack becomes dense if one language decides its routes. Otherwise it loses idle experts."""

    def __init__(self, model: TrainedModel, directions: Sequence[Direction]) -> None:
        self._old = old = model.config.model
        self._choices = {
            stack: _choices(model, stack, {d[_SIDES[by]] for d in directions})
            for stack, by in routed_by(old).items()
            if by != "token"
        }
        self._dense = [s for s, own in self._choices.items() if own.expert_LNK.shape[1] == 1]
        sparse = [stack for stack in old.expert_stacks if stack not in self._dense]
        self._count = max(map(self._needed, sparse), default=1)
        if self._count == old.num_experts and not self._dense:
            raise UserError(
                f"No expert can go without a change to the translations: {self._obstacle(sparse)}. "
                "Keep fewer languages, or give --num_experts to prune by load."
            )
        self.config = old.dense()
        if sparse:
            where = sparse[0] if self._dense else old.experts_in
            self.config = old.updated(num_experts=self._count, experts_in=where)
        for stack in self._dense:
            log.info("One language decides the %s's routes, so it becomes dense", stack)

    def layer(self, stack: StackName, old: Layer) -> Layer:
        """The new weights of a stack's MoE layers."""
        if stack in self._dense:
            expert_L1K, weight_L1K = self._choices[stack]
            return expert_weights.merged(expert_L1K[:, 0], weight_L1K[:, 0], old)
        if self._count == self._old.num_experts:
            return old
        # Experts that no language chose fill up the layers that need fewer than the others.
        is_idle_LE = ~self._is_used(stack)
        kept_LC = np.sort(np.argsort(is_idle_LE, axis=1, kind="stable")[:, : self._count])
        return expert_weights.pruned(kept_LC, {}, old)

    def _needed(self, stack: StackName) -> int:
        if stack not in self._choices or self._needs_all():
            return self._old.num_experts
        return int(self._is_used(stack).sum(1).max())

    def _needs_all(self) -> bool:
        routing = self._old.routing
        return routing.score == "softmax" and not routing.sums_to_one

    def _is_used(self, stack: StackName) -> np.ndarray:
        expert_LNK1 = self._choices[stack].expert_LNK[..., None]
        return (expert_LNK1 == np.arange(self._old.num_experts)).any((1, 2))

    def _obstacle(self, sparse: Sequence[StackName]) -> str:
        if by_token := [stack for stack in sparse if stack not in self._choices]:
            return f"the {by_token[0]} routes by token, and both stacks have one number of experts"
        if self._needs_all():
            return (
                "a top-1 gate's weight, or any that is not normalised, depends on all the experts"
            )
        return "these languages use them all"


def _choices(model: TrainedModel, stack: StackName, languages: Collection[str]) -> _Choices:
    routing = stack_config(model.config.model, stack).routing
    if routing.router != "top_k":
        raise UserError(f"Give --num_experts, as the router '{routing.router}' has no exact part.")
    id_N = np.unique([routing.language_id(language) for language in languages])

    def logits(weights: Any) -> Any:
        *_, block = weights[stack]["repeats"][0]["blocks"].values()
        layer = block["feed_forward"]
        language_LNM = layer["router"]["language_embedding"][:, id_N]
        return jnp.matmul(language_LNM, layer["wg"], precision="highest")

    logits_LNE = model.placement.jit(logits)(model.weights)
    expert_LNK = np.argsort(-logits_LNE, axis=2, kind="stable")[..., : routing.top_k]
    score = jax.nn.softmax if routing.score == "softmax" else jax.nn.sigmoid
    weight_LNK = np.take_along_axis(np.asarray(score(np.asarray(logits_LNE))), expert_LNK, 2)
    total_LN1 = weight_LNK.sum(2, keepdims=True) if routing.sums_to_one else 1
    return _Choices(expert_LNK, weight_LNK / total_LN1)
