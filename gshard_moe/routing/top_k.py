"""GShard's router, with the variants that `model.routing` selects."""

from gshard_moe.routing.gating import topk_gating
from gshard_moe.routing.record import Routing
from gshard_moe.routing.router import Losses, Router, Tokens, register_router


@register_router("top_k")
class TopK(Router):
    """Sends each token to the experts with the highest logits."""

    uses_languages = False

    def __init_subclass__(cls, **options: bool) -> None:
        super().__init_subclass__(**options)
        cls.uses_languages = vars(cls).get("uses_languages", True)  # as for any other router

    def __call__(self, tokens: Tokens, capacity: int | None) -> tuple[Routing, Losses]:
        config = self.config
        skips = config.top_k - 1 if tokens.train and config.second_expert == "random" else 0
        masks = config.top_k if tokens.train and config.output_masking else 0
        draws = tokens.uniform(skips + masks)
        routing = topk_gating(
            tokens.logits_GSE,
            capacity or tokens.padding_GS.shape[1],
            k=config.top_k,
            padding=tokens.padding_GS,
            normalize=config.normalize,
            priority=config.priority if capacity else "position",
            bias=tokens.bias_E,
            second_expert="random" if skips else "all",
            threshold=config.threshold,
            uniform=draws[..., :skips],
        )
        if masks:
            kept_GSK = draws[..., skips:] >= config.output_masking
            scale_GSK = kept_GSK / (1 - config.output_masking)
            routing = routing._replace(weight=routing.weight * scale_GSK)
        return routing, {}
