"""Who may attend to whom in packed rows. Segment 0 is padding."""

import dataclasses

import jax
import jax.numpy as jnp

SHARED = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments:
    """A token sees its own sentence only; if `causal`, only up to itself.

    Every sentence of a row also sees the segment `SHARED`, which may begin the row.
    """

    query_BL: jax.Array
    key_BT: jax.Array
    causal: bool = dataclasses.field(default=False, metadata={"static": True})


Mask = Segments | jax.Array


def dense(mask: Mask) -> jax.Array:
    """[B,L,T], true where a query sees a key."""
    if not isinstance(mask, Segments):
        return mask
    same_BLT = mask.query_BL[:, :, None] == mask.key_BT[:, None, :]
    same_BLT |= mask.key_BT[:, None, :] == SHARED
    return same_BLT & jnp.tri(same_BLT.shape[1], dtype=bool) if mask.causal else same_BLT
