"""Random numbers for training, from one key for each row of the batch.

A row's noise is then the same on every mesh and in every microbatch. Keys are expanded with an
integer hash, which fuses into its consumer and costs far less than Threefry.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np


def row_keys(key: jax.Array, row_B: jax.Array) -> jax.Array:
    """The keys of the rows with these numbers."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, row_B)


def split_rows(key_B: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Independent keys of shape `[*shape, B]`."""
    return jax.vmap(lambda key: jax.random.split(key, shape), out_axes=len(shape))(key_B)


def uniform(key_B: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Draws in [0, 1) of shape `[B, ...]`."""
    return (_bits(key_B, shape) >> 8).astype(jnp.float32) / 2**24


def dropout(x: jax.Array, rate: float, key_B: jax.Array | None) -> jax.Array:
    """Does nothing without keys, as in evaluation."""
    if key_B is None or rate == 0:
        return x
    keep = _bits(key_B, x.shape) >= np.uint32(rate * 2**32)
    return jnp.where(keep, x * (1 / (1 - rate)), 0)


def _bits(key_B: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    words = jax.random.key_data(key_B).reshape(shape[0], *[1] * (len(shape) - 1), -1)
    counter = jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32).reshape(shape[1:])
    # MurmurHash3's finaliser, with a word of the key before each multiplication.
    h = counter + words[..., 0]
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B) + words[..., 1]
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return h ^ (h >> 16)
