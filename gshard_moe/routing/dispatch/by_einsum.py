"""The paper's dispatch: einsums with one-hot [G,S,E,C] tensors, which suit a TPU's matrix unit."""

import jax
import jax.numpy as jnp

from gshard_moe.routing.record import Routing
from gshard_moe.sharding import constrain


def dispatch(x_GSM: jax.Array, routing: Routing, num_experts: int, capacity: int) -> jax.Array:
    """Puts each token into its slots, giving [E,G,C,M]. Empty slots hold zeros."""
    ones_GSK = jnp.ones_like(routing.weight, x_GSM.dtype)
    mask_GSEC = _spread(ones_GSK, routing, num_experts, capacity)
    return jnp.einsum("GSEC,GSM->EGCM", mask_GSEC, x_GSM)


def combine(y_EGCM: jax.Array, routing: Routing) -> jax.Array:
    """The weighted sum of each token's slots, giving [G,S,M]."""
    E, _, C, _ = y_EGCM.shape
    weight_GSEC = _spread(routing.weight.astype(y_EGCM.dtype), routing, E, C)
    return jnp.einsum("GSEC,EGCM->GSM", weight_GSEC, y_EGCM)


def _spread(value_GSK: jax.Array, routing: Routing, num_experts: int, capacity: int) -> jax.Array:
    expert_GSKE = jax.nn.one_hot(routing.expert, num_experts, dtype=value_GSK.dtype)
    # A token meets an expert at most once, so K can be summed away before C appears.
    value_GSE = (value_GSK[..., None] * expert_GSKE).sum(2)
    slot_GSE = jnp.where(expert_GSKE > 0, routing.slot[..., None], -1).max(2)
    value_GSEC = value_GSE[..., None] * jax.nn.one_hot(slot_GSE, capacity, dtype=value_GSK.dtype)
    return constrain(value_GSEC, "group", None, None, None)
