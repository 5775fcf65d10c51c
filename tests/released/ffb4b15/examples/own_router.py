"""A router that learns which experts each source language prefers.

gshard-moe train --plugin=examples/own_router.py --config=tiny \
    --set model.routing.router=by_language --set model.routing.options.penalty=0.01
"""

import jax.numpy as jnp
from flax import nnx

import gshard_moe
from gshard_moe.routing import Losses, RouterSpec, Routing, Tokens, TopK


@gshard_moe.register_router("by_language")
class ByLanguage(TopK):
    """GShard's router, with a learned offset to the logits for each language and expert."""

    def __init__(self, spec: RouterSpec, rngs: nnx.Rngs, penalty: float = 0.001) -> None:
        super().__init__(spec, rngs)
        self.penalty = penalty
        self.offsets = nnx.Param(jnp.zeros((spec.config.num_languages, spec.num_experts)))

    def __call__(self, tokens: Tokens, capacity: int | None) -> tuple[Routing, Losses]:
        offset_GSE = self.offsets[...][tokens.languages.source]
        shifted = tokens._replace(logits_GSE=tokens.logits_GSE + offset_GSE)
        routing, _ = super().__call__(shifted, capacity)
        # Small offsets leave the languages free to share experts.
        size_GS = jnp.square(offset_GSE).mean(-1)
        return routing, {"offset_penalty": self.penalty * size_GS}
