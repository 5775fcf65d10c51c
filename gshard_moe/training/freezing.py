"""`train.freeze`: the weights that stay as they are, and so need no gradient and no moments."""

from collections.abc import Collection
from typing import Any

import jax

from gshard_moe.errors import UserError
from gshard_moe.sharding.layout import Axes
from gshard_moe.sharding.placement import dotted

_ROUTER_NAMES = {"wg", "bias", "router"}  # within an MoE layer


def trained_mask(weights: Any, axes: Any, freeze: Collection[str]) -> Any:
    """True for each weight that is trained."""

    def is_trained(path: Any, _: Any, own_axes: Axes) -> bool:
        top, *rest = dotted(path).split(".")
        parts = {top if top in ("encoder", "decoder") else "embeddings"}
        if "feed_forward" in rest and rest[rest.index("feed_forward") + 1] in _ROUTER_NAMES:
            parts.add("routers")
        if "expert" not in own_axes and "shared" not in rest:
            parts.add("all_but_experts")
        return parts.isdisjoint(freeze)

    mask = jax.tree.map_with_path(is_trained, weights, axes)
    if not any(jax.tree.leaves(mask)):
        raise UserError("train.freeze leaves nothing to train. Take a part out of it.")
    return mask


def only_trained(mask: Any, tree: Any) -> Any:
    """With None for each frozen weight."""
    return jax.tree.map(lambda is_trained, x: x if is_trained else None, mask, tree)


def joined(mask: Any, trained: Any, whole: Any) -> Any:
    """`whole` with the values of `trained`, where it is not frozen."""
    return jax.tree.map(
        lambda is_trained, new, old: new if is_trained else old, mask, trained, whole
    )
