"""What a router returns."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp


class RouterStats(NamedTuple):
    """Sums over real tokens, so that microbatches add up exactly and padding changes nothing."""

    tokens: jax.Array
    balance_sum: jax.Array  # each token counts the balance loss of its group
    z_sum: jax.Array
    load: jax.Array  # [E]: the choices that asked each expert for a slot
    dropped: jax.Array  # those that found none
    loss_sums: Mapping[str, jax.Array] = {}  # the router's own losses, by name

    @property
    def tried(self) -> jax.Array:
        return self.load.sum(-1)

    @property
    def balance_loss(self) -> jax.Array:
        """1 when the load is even, and E when one expert takes it all."""
        return self.balance_sum / jnp.maximum(self.tokens, 1)

    @property
    def z_loss(self) -> jax.Array:
        """The mean squared log-sum-exp of the router's logits."""
        return self.z_sum / jnp.maximum(self.tokens, 1)

    @property
    def dropped_fraction(self) -> jax.Array:
        return self.dropped / jnp.maximum(self.tried, 1)


class Routing(NamedTuple):
    """Each token's choices. One that was not kept has expert -1, slot -1 and weight 0."""

    expert: jax.Array  # [G,S,K]
    slot: jax.Array  # [G,S,K]
    weight: jax.Array  # [G,S,K]
    aux_loss: jax.Array  # the balance loss as GShard's code has it, which depends on padding
    stats: RouterStats

    def window(self, start: jax.Array | int, capacity: int) -> Self:
        """Keeps the choices in the `capacity` slots from `start`, and counts slots from there."""
        slot = self.slot - start
        inside = (slot >= 0) & (slot < capacity)
        return self._replace(
            expert=jnp.where(inside, self.expert, -1),
            slot=jnp.where(inside, slot, -1),
            weight=jnp.where(inside, self.weight, 0),
        )
