"""Who may attend to whom in packed rows. Segment 0 is padding."""

import jax
import jax.numpy as jnp


def same_segment(query_BL: jax.Array, key_BT: jax.Array) -> jax.Array:
    """[B,L,T]: a token sees its own sentence only."""
    return query_BL[:, :, None] == key_BT[:, None, :]


def causal(segment_BL: jax.Array) -> jax.Array:
    """[B,L,L]: a token sees its own sentence, up to itself."""
    return same_segment(segment_BL, segment_BL) & jnp.tri(segment_BL.shape[1], dtype=bool)
