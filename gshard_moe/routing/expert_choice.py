"""Expert choice (Zhou et al. 2022): each expert takes the tokens that suit it best."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from gshard_moe.errors import UserError
from gshard_moe.routing.assignment import assign_slots
from gshard_moe.routing.record import Routing
from gshard_moe.routing.router import Losses, Router, RouterSpec, Tokens, register_router

_NEVER = -1e9
_THRESHOLD_SPEED = 4.0  # so that the thresholds keep up with the scores that they follow
_THRESHOLD_WEIGHT = 0.01


@register_router("expert_choice")
class ExpertChoice(Router):
    """In training, each expert takes an equal share of a group, so tokens average `top_k` experts.

    A translation must not depend on its batch. So each expert also learns the score at which it
    stops taking tokens, and outside training it takes every token that scores above that.
    A token that over `most_experts` take keeps the best of them. By default that is `2 * top_k`.
    """

    uses_languages = False
    looks_ahead = True

    def __init__(self, spec: RouterSpec, rngs: nnx.Rngs, most_experts: int | None = None) -> None:
        super().__init__(spec, rngs)
        config = spec.config
        if config.by != "token" or config.balance == "bias":
            raise UserError(
                "Experts that choose their tokens can neither route by language nor use a bias. "
                "Set model.routing.encoder_by to token, and model.routing.balance to loss."
            )
        if config.score != "softmax":
            raise UserError("Experts that choose their tokens need model.routing.score=softmax.")
        most = 2 * config.top_k if most_experts is None else most_experts
        if not isinstance(most, int) or most < config.top_k:
            raise UserError(f"most_experts must be a number from top_k up; got {most!r}.")
        self.most_experts = min(most, spec.num_experts)
        self.threshold = nnx.Param(jnp.ones(spec.num_experts))  # Adafactor hardly moves a zero

    def __call__(self, tokens: Tokens, capacity: int | None) -> tuple[Routing, Losses]:
        logprob_GSE = jax.nn.log_softmax(tokens.logits_GSE)
        score_GSE = jax.lax.stop_gradient(logprob_GSE) + math.log(self.num_experts)  # 0 is even
        score_GSE = jnp.where(tokens.padding_GS[..., None], _NEVER, score_GSE)
        threshold_E = 1 + _THRESHOLD_SPEED * (self.threshold[...] - 1)

        losses, cutoff_G1E = {}, threshold_E[None, None]
        if tokens.train:
            cutoff_G1E = self._cutoffs(score_GSE, tokens.padding_GS)
            error_G1 = jnp.square(threshold_E - cutoff_G1E).mean(-1)
            losses["threshold"] = _THRESHOLD_WEIGHT * jnp.where(tokens.padding_GS, 0, error_G1)

        taken_GSE = jnp.where(score_GSE >= cutoff_G1E, score_GSE, _NEVER)
        score_GSK, expert_GSK = jax.lax.top_k(taken_GSE, self.most_experts)
        weight_GSK = jnp.exp(jnp.take_along_axis(logprob_GSE, expert_GSK, 2))
        expert_GSK = jnp.where(score_GSK > _NEVER, expert_GSK, -1)
        return assign_slots(tokens, expert_GSK, weight_GSK, capacity), losses

    def _cutoffs(self, score_GSE: jax.Array, padding_GS: jax.Array) -> jax.Array:
        """The score of the last token that each expert takes."""
        share = self.config.top_k / self.num_experts
        best_GEC, _ = jax.lax.top_k(score_GSE.mT, math.ceil(share * padding_GS.shape[1]))
        count_G = jnp.ceil(share * jnp.sum(~padding_GS, 1)).astype(int)
        last_G11 = jnp.clip(count_G, 1, best_GEC.shape[2])[:, None, None] - 1
        return jnp.take_along_axis(best_GEC, last_G11, 2).mT
