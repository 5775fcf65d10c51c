"""The gathers of index dispatch. An index out of range stands for a row of zeros."""

import jax
import jax.numpy as jnp

from gshard_moe.kernels import choice
from gshard_moe.kernels.derivatives import derived_as
from gshard_moe.kernels.native import library

Weight = jax.Array | None


def take(x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.asarray(x).at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def look_up(table_VM: jax.Array, index: jax.Array) -> jax.Array:
    """`table[index]`. On a CPU, XLA would fuse it into a loop over single elements."""
    if choice.rows(table_VM.dtype) == "native":
        return mix_rows(table_VM, index.reshape(-1, 1)).reshape(*index.shape, table_VM.shape[1])
    return table_VM[index]


def mix_rows(x_PM: jax.Array, index_NK: jax.Array, weight_NK: Weight = None) -> jax.Array:
    """The sum of K rows of `x`, N times, with weights if they are given."""
    if choice.rows(x_PM.dtype) == "native":
        return derived_as(reference_mix, native_mix, x_PM, index_NK, weight_NK)
    return reference_mix(x_PM, index_NK, weight_NK)


def row_dots(x_NM: jax.Array, index_P: jax.Array, y_PM: jax.Array) -> jax.Array:
    """The dot product of each row of `y` with a row of `x`, in float32."""
    if choice.rows(x_NM.dtype) == "native":
        return derived_as(reference_dots, native_dots, x_NM, index_P, y_PM)
    return reference_dots(x_NM, index_P, y_PM)


def reference_mix(x_PM: jax.Array, index_NK: jax.Array, weight_NK: Weight) -> jax.Array:
    terms = [take(x_PM, index_N).astype(jnp.float32) for index_N in index_NK.T]
    if weight_NK is not None:
        terms = [weight_NK[:, k, None] * term_NM for k, term_NM in enumerate(terms)]
    return jax.tree.reduce(jnp.add, terms).astype(x_PM.dtype)


def reference_dots(x_NM: jax.Array, index_P: jax.Array, y_PM: jax.Array) -> jax.Array:
    return (take(x_NM, index_P).astype(jnp.float32) * y_PM).sum(-1)


def native_mix(x_PM: jax.Array, index_NK: jax.Array, weight_NK: Weight) -> jax.Array:
    weight_NK = jnp.ones(index_NK.shape) if weight_NK is None else weight_NK
    result = jax.ShapeDtypeStruct((len(index_NK), x_PM.shape[1]), x_PM.dtype)
    inputs = x_PM, index_NK.astype(jnp.int32), weight_NK.astype(jnp.float32)
    return library.call("mix_rows", result, *inputs)


def native_dots(x_NM: jax.Array, index_P: jax.Array, y_PM: jax.Array) -> jax.Array:
    inputs = x_NM, index_P.astype(jnp.int32), y_PM.astype(x_NM.dtype)
    return library.call("row_dots", library.like(index_P, jnp.float32), *inputs)
