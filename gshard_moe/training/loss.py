"""The training objective, as sums that microbatches and devices can add up."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gshard_moe.config import RoutingConfig
from gshard_moe.models import Seq2Seq
from gshard_moe.routing import RouterStats


class Sums(NamedTuple):
    cross_entropy: jax.Array
    routers: dict[str, RouterStats]  # for each side, with an entry for each MoE layer


def loss_sums(
    model: Seq2Seq, batch: Mapping[str, jax.Array], key_B: jax.Array | None, smoothing: float
) -> Sums:
    y_BLM, routers = model(batch, key_B)
    logits_BLV = model.embedding.logits(y_BLM)
    loss_BL = cross_entropy(logits_BLV, batch["target"], model.embedding.vocab_size, smoothing)
    return Sums(jnp.where(batch["target_segment"] > 0, loss_BL, 0).sum(), routers)


def cross_entropy(
    logits_BLV: jax.Array, target_BL: jax.Array, vocab_size: int, smoothing: float
) -> jax.Array:
    """Against a target that spreads `smoothing` evenly over the first `vocab_size` columns."""
    id_V = jnp.arange(logits_BLV.shape[-1])
    wanted_BLV = (id_V == target_BL[..., None]) * (1 - smoothing)
    wanted_BLV += (id_V < vocab_size) * (smoothing / vocab_size)
    return jax.nn.logsumexp(logits_BLV, axis=-1) - (wanted_BLV * logits_BLV).sum(-1)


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
    return {
        "loss": entropy + config.balance_weight * balance + config.z_weight * z,
        "cross_entropy": entropy,
        "balance_loss": balance,
        "z_loss": z,
    }


def dropped_fraction(sums: Sums) -> jax.Array:
    """The share of the choices, over all layers, that found their expert full."""
    dropped = sum(stats.dropped.sum() for stats in sums.routers.values())
    return dropped / jnp.maximum(sum(stats.tried.sum() for stats in sums.routers.values()), 1)
