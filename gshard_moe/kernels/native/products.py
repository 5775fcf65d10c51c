"""The two products of `fused.Products`. They read float32 weights, whatever the rows' type."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from gshard_moe.kernels import fused
from gshard_moe.kernels.formula import Weights
from gshard_moe.kernels.native import library
from gshard_moe.kernels.native.packed import Packed, packed_product


def _rows(
    x_RI: jax.Array,
    w_EIO: jax.Array | Packed,
    count_E: jax.Array,
    gate_RO: jax.Array | None = None,
    *,
    transposed: bool = False,
    relu: bool = False,
) -> jax.Array:
    if isinstance(w_EIO, Packed):
        return packed_product(x_RI, w_EIO, count_E, relu)
    result = jax.ShapeDtypeStruct((len(x_RI), w_EIO.shape[1 if transposed else 2]), x_RI.dtype)
    inputs = [x_RI, w_EIO.astype(jnp.float32), count_E.astype(jnp.int32)]
    inputs += [] if gate_RO is None else [gate_RO]
    return library.call("rows_product", result, *inputs, transposed=transposed, relu=relu)


def _weights(x_RI: jax.Array, dy_RO: jax.Array, count_E: jax.Array) -> jax.Array:
    result = jax.ShapeDtypeStruct((len(count_E), x_RI.shape[1], dy_RO.shape[1]), jnp.float32)
    return library.call("weights_product", result, x_RI, dy_RO, count_E.astype(jnp.int32))


PRODUCTS = fused.Products(_rows, _weights)


def as_one_expert(
    function: Callable[..., jax.Array], weights: jax.Array | Weights, x: jax.Array
) -> jax.Array:
    """A function of `fused`, for a dense layer."""
    x_RI = x.reshape(-1, x.shape[-1])
    y_RO = function(PRODUCTS, weights, x_RI, jnp.full(1, len(x_RI)))
    return y_RO.reshape(*x.shape[:-1], y_RO.shape[1])
