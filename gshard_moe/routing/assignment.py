"""Giving slots to choices that a router has made in its own way."""

import jax
import jax.numpy as jnp

from gshard_moe.routing.gating import count_choices, queue_positions
from gshard_moe.routing.record import RouterStats, Routing
from gshard_moe.routing.router import Tokens


def assign_slots(
    tokens: Tokens, expert_GSK: jax.Array, weight_GSK: jax.Array, capacity: int | None
) -> Routing:
    """Serves all first choices in token order, then all second ones, while experts have room.

    Expert -1 is no choice, and one that does not exist counts as dropped.
    The result has no balance loss and no z-loss.
    """
    E = tokens.logits_GSE.shape[-1]
    tried_GSK = (expert_GSK >= 0) & ~tokens.padding_GS[..., None]
    asked_GSK = jnp.where(tried_GSK & (expert_GSK < E), expert_GSK, -1).astype(jnp.int32)
    slot_GSK = queue_positions(asked_GSK, E)
    kept_GSK = asked_GSK >= 0
    if capacity:
        kept_GSK &= slot_GSK < capacity
    no_loss = jnp.zeros(())
    return Routing(
        expert=jnp.where(kept_GSK, asked_GSK, -1),
        slot=jnp.where(kept_GSK, slot_GSK, -1),
        weight=jnp.where(kept_GSK, weight_GSK, 0).astype(jnp.float32),
        aux_loss=no_loss,
        stats=RouterStats(
            tokens=jnp.sum(~tokens.padding_GS, dtype=jnp.float32),
            balance_sum=no_loss,
            z_sum=no_loss,
            load=count_choices(asked_GSK, E),
            dropped=jnp.sum(tried_GSK & ~kept_GSK, dtype=jnp.float32),
        ),
    )
