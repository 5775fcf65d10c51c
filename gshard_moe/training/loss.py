"""The training objective, as sums that microbatches and devices can add up."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gshard_moe.config import RoutingConfig
from gshard_moe.models import Model
from gshard_moe.routing import RouterStats


class Sums(NamedTuple):
    cross_entropy: jax.Array
    routers: dict[str, RouterStats]  # for each side, with an entry for each MoE layer


def loss_sums(
    model: Model, batch: Mapping[str, jax.Array], key_B: jax.Array | None, smoothing: float
) -> Sums:
    y_BLM, routers = model(batch, key_B)
    real_BL = batch["target_segment"] > 0
    return Sums(model.embedding.cross_entropy(y_BLM, batch["target"], real_BL, smoothing), routers)


def token_counts(batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    return {side: jnp.count_nonzero(batch[f"{side}_segment"]) for side in ("source", "target")}


def losses(
    sums: Sums, tokens: Mapping[str, jax.Array], config: RoutingConfig
) -> dict[str, jax.Array]:
    """`loss` and its terms, per real token of the whole batch. Router losses add over layers."""
    per_token = {side: 1 / jnp.maximum(count, 1) for side, count in tokens.items()}
    entropy = sums.cross_entropy * per_token["target"]
    balance = z = jnp.zeros(())
    for side, stats in sums.routers.items():
        balance += stats.balance_sum.sum() * per_token[side]
        z += stats.z_sum.sum() * per_token[side]
    balance_weight = config.balance_weight if config.balance == "loss" else 0
    return {
        "loss": entropy + balance_weight * balance + config.z_weight * z,
        "cross_entropy": entropy,
        "balance_loss": balance,
        "z_loss": z,
    }


def router_metrics(routers: Mapping[str, RouterStats]) -> dict[str, jax.Array]:
    """Over all layers: the share of choices that were dropped, and the extremes of the load."""
    if not routers:
        return {"dropped_fraction": jnp.zeros(())}
    stats = jax.tree.map(lambda *sides: jnp.concatenate(sides), *routers.values())
    relative = stats.load / jnp.maximum(stats.load.mean(-1, keepdims=True), 1e-9)  # 1 is even
    return {
        "dropped_fraction": stats.dropped.sum() / jnp.maximum(stats.tried.sum(), 1),
        "max_load": relative.max(),
        "min_load": relative.min(),
    }
