"""GShard's router, with the variants that `model.routing` selects."""

import jax
from flax import nnx

from gshard_moe.routing.gating import topk_gating
from gshard_moe.routing.record import Routing
from gshard_moe.routing.router import Losses, Router, RouterSpec, Tokens, register_router


@register_router("top_k")
class TopK(Router):
    """Sends each token to the experts with the highest logits.

    With `by: source_lang` or `target_lang`, the gate reads a learnt vector of that language in
    place of the token, so all its tokens go the same way (Kudugunta et al. 2021).
    """

    uses_languages = False

    def __init_subclass__(cls, **options: bool) -> None:
        super().__init_subclass__(**options)
        cls.uses_languages = vars(cls).get("uses_languages", True)  # as for any other router

    def __init__(self, spec: RouterSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, rngs)
        if spec.config.by != "token":
            shape = spec.config.num_languages, spec.width
            self.language_embedding = nnx.Param(jax.random.normal(rngs.params(), shape))

    def __call__(self, tokens: Tokens, capacity: int | None) -> tuple[Routing, Losses]:
        config = self.config
        skips = config.top_k - 1 if tokens.train and config.second_expert == "random" else 0
        masks = config.top_k if tokens.train and config.output_masking else 0
        draws = tokens.uniform(skips + masks)
        routing = topk_gating(
            self._logits(tokens),
            capacity or tokens.padding_GS.shape[1],
            k=config.top_k,
            padding=tokens.padding_GS,
            score=config.score,
            normalize=config.normalize,
            priority=config.priority if capacity else "position",
            bias=tokens.bias_E,
            balance_over=config.balance_over,
            second_expert="random" if skips else "all",
            threshold=config.threshold,
            uniform=draws[..., :skips],
        )
        if masks:
            kept_GSK = draws[..., skips:] >= config.output_masking
            scale_GSK = kept_GSK / (1 - config.output_masking)
            routing = routing._replace(weight=routing.weight * scale_GSK)
        return routing, {}

    def _logits(self, tokens: Tokens) -> jax.Array:
        if self.config.by == "token":
            return tokens.logits_GSE
        source_GS, target_GS = tokens.languages
        logits_NE = tokens.gate(self.language_embedding[...])
        return logits_NE[source_GS if self.config.by == "source_lang" else target_GS]
