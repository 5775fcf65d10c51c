"""Random numbers for training, from one key for each row of the batch.

A row's noise is then the same on every mesh and in every microbatch. Keys are expanded with an
integer hash, which fuses into its consumer, and costs far less than Threefry to compile and to run.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl


def hash_key(seed: int) -> jax.Array:
    """A key for `jax.random` and `nnx.Rngs` that draws with the hash."""
    return jax.random.key(seed, impl=_HASH)


def row_keys(key: jax.Array, row_B: jax.Array) -> jax.Array:
    """The keys of the rows with these numbers."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, row_B)


def split_rows(key_B: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Independent keys of shape `[*shape, B]`."""
    return jax.vmap(lambda key: jax.random.split(key, shape), out_axes=len(shape))(key_B)


def uniform(key_B: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Draws in [0, 1) of shape `[B, ...]`."""
    return jax.vmap(lambda key: jax.random.uniform(key, shape[1:]))(key_B)


def dropout(x: jax.Array, rate: float, key_B: jax.Array | None) -> jax.Array:
    """Does nothing without keys, as in evaluation."""
    if key_B is None or rate == 0:
        return x
    bits = jax.vmap(lambda key: jax.random.bits(key, x.shape[1:], jnp.uint32))(key_B)
    return jnp.where(bits >= np.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)


def _mix(counter: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser, with a word of the key before each multiplication."""
    h = counter + first
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B) + second
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return h ^ (h >> 16)


def _derive(key: jax.Array, counter: jax.Array) -> tuple[jax.Array, jax.Array]:
    first = _mix(counter.astype(jnp.uint32), key[0], key[1])
    return first, _mix(first, key[1], key[0] ^ np.uint32(0x9E3779B9))


def _count(shape: tuple[int, ...]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _fold_in(key: jax.Array, counter: jax.Array | int) -> jax.Array:
    return jnp.stack(_derive(key, jnp.asarray(counter)), axis=-1)


def _random_bits(key: jax.Array, bit_width: int, shape: tuple[int, ...]) -> jax.Array:
    if bit_width != 32:
        raise NotImplementedError("The hash gives 32 bits at a time.")
    if len(shape) <= 2:
        return _mix(_count(shape), key[0], key[1])
    # A key for each matrix: a stack of experts has more elements than 32 bits can count.
    return _mix(_count(shape[-2:]), *_derive(key, _count((*shape[:-2], 1, 1))))


_HASH = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _fold_in(jnp.array([0x243F6A88, 0x13198A2E], jnp.uint32), seed),
    split=lambda key, shape: _fold_in(key, _count(tuple(shape))),
    fold_in=_fold_in,
    random_bits=lambda key, bit_width, shape: _random_bits(key, bit_width, tuple(shape)),
    name="gshard_moe_hash",
    tag="hash",
)
