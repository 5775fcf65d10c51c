"""Grouped products and their gradients, for kernels that can apply a ReLU as they write."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from gshard_moe.kernels.derivatives import derived_as
from gshard_moe.kernels.formula import Weights, by_row, feed_forward, row_experts
from gshard_moe.kernels.low_rank import Adapted


class Products(NamedTuple):
    """Two kernels, which compute what `reference_rows` and `reference_weights` do."""

    rows: Callable[..., jax.Array]
    weights: Callable[..., jax.Array]


def reference_rows(
    x_RI: jax.Array,
    w_EIO: jax.Array,
    count_E: jax.Array,
    gate_RO: jax.Array | None = None,
    *,
    transposed: bool = False,
    relu: bool = False,
) -> jax.Array:
    """Each expert's rows times its weight. Zero after the last expert, and where `gate` is."""
    w_EIO = w_EIO.astype(x_RI.dtype)
    y_RO = jax.lax.ragged_dot(x_RI, w_EIO.mT if transposed else w_EIO, count_E)
    y_RO = jax.nn.relu(y_RO) if relu else y_RO
    return y_RO if gate_RO is None else jnp.where(gate_RO > 0, y_RO, 0)


def reference_weights(x_RI: jax.Array, dy_RO: jax.Array, count_E: jax.Array) -> jax.Array:
    """`x.T @ dy` over each expert's rows. JAX could not differentiate it as a ragged product."""
    own_RE = jax.nn.one_hot(row_experts(count_E, len(x_RI)), len(count_E), dtype=x_RI.dtype)
    return jnp.einsum("RE,RI,RO->EIO", own_RE, x_RI, dy_RO, preferred_element_type=jnp.float32)


def _rows(
    kernels: Products, x_RI: jax.Array, w: jax.Array, *args: jax.Array, **options: bool
) -> jax.Array:
    """A dense layer's weight gets its axis E only here, or a scan would save a copy of it."""
    w_EIO = w if len(w.shape) == 3 else jax.tree.map(lambda x: x[None], w)
    return derived_as(reference_rows, kernels.rows, x_RI, w_EIO, *args, **options)


def _weights(kernels: Products, w_EIO: jax.Array, *args: jax.Array) -> jax.Array:
    def typed(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda *args: function(*args).astype(w_EIO.dtype).reshape(w_EIO.shape)

    return derived_as(typed(reference_weights), typed(kernels.weights), *args)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def product(kernels: Products, w_EIO: jax.Array, x_RI: jax.Array, count_E: jax.Array) -> jax.Array:
    return _rows(kernels, x_RI, w_EIO, count_E)


def _product_forward(kernels: Products, *args: jax.Array) -> tuple[jax.Array, Any]:
    w_EIO, x_RI, count_E = args
    return checkpoint_name(_rows(kernels, x_RI, w_EIO, count_E), "product"), args


def _product_backward(kernels: Products, saved: Any, dy_RO: jax.Array) -> tuple[Any, ...]:
    w_EIO, x_RI, count_E = saved
    dx_RI = _rows(kernels, dy_RO, w_EIO, count_E, transposed=True)
    return _weights(kernels, w_EIO, x_RI, dy_RO, count_E), dx_RI, None


product.defvjp(_product_forward, _product_backward)


def experts(kernels: Products, weights: Weights, x_RM: jax.Array, count_E: jax.Array) -> jax.Array:
    """The feed-forward layer of each row's expert."""
    if weights.activation == "relu" and weights.bi is None and not isinstance(weights.wi, Adapted):
        return _relu_experts(kernels, weights, x_RM, count_E)

    def multiply(x_RI: jax.Array, w_EIO: jax.Array) -> jax.Array:
        return product(kernels, w_EIO, x_RI, count_E)

    if len(weights.wi.shape) == 2:
        return feed_forward(multiply, weights, x_RM)
    return feed_forward(multiply, weights, x_RM, spread=by_row(count_E, len(x_RM)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _relu_experts(
    kernels: Products, weights: Weights, x_RM: jax.Array, count_E: jax.Array
) -> jax.Array:
    return _relu_forward(kernels, weights, x_RM, count_E)[0]


def _relu_forward(
    kernels: Products, weights: Weights, x_RM: jax.Array, count_E: jax.Array
) -> tuple[jax.Array, Any]:
    h_RH = checkpoint_name(_rows(kernels, x_RM, weights.wi, count_E, relu=True), "product")
    y_RM = checkpoint_name(_rows(kernels, h_RH, weights.wo, count_E), "product")
    return y_RM, (weights, x_RM, h_RH, count_E)


def _relu_backward(kernels: Products, saved: Any, dy_RM: jax.Array) -> tuple[Any, ...]:
    weights, x_RM, h_RH, count_E = saved
    wi, wo = weights.wi, weights.wo
    dh_RH = _rows(kernels, dy_RM, wo, count_E, h_RH, transposed=True)
    dwo = _weights(kernels, wo, h_RH, dy_RM, count_E)
    dwi = _weights(kernels, wi, x_RM, dh_RH, count_E)
    return Weights(dwi, dwo), _rows(kernels, dh_RH, wi, count_E, transposed=True), None


_relu_experts.defvjp(_relu_forward, _relu_backward)
