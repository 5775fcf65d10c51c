"""Small experts in one pass. N counts tokens, and K the choices of each."""

import jax
import jax.numpy as jnp

from gshard_moe.kernels.formula import Weights
from gshard_moe.kernels.native import library


def forward(
    weights: Weights, x_NM: jax.Array, weight_NK: jax.Array, expert_NK: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The result, and what the activation read."""
    halves = 1 if weights.wv is None else 2
    hidden = jax.ShapeDtypeStruct((halves, expert_NK.size, weights.wi.shape[-1]), x_NM.dtype)
    results = library.like(x_NM), hidden, _scratch(x_NM, expert_NK)
    y_NM, hidden, _ = library.call(
        "experts", results, x_NM, *_matrices(weights), weight_NK, expert_NK
    )
    return y_NM, hidden


def backward(
    weights: Weights,
    x_NM: jax.Array,
    weight_NK: jax.Array,
    expert_NK: jax.Array,
    hidden: jax.Array,
    dy_NM: jax.Array,
) -> tuple[Weights, jax.Array, jax.Array]:
    inputs = x_NM, *_matrices(weights), weight_NK
    results = *map(library.like, inputs), _scratch(x_NM, expert_NK)
    found = library.call("experts_backward", results, *inputs, expert_NK, hidden, dy_NM)
    dx_NM, dwi, dwv, dwo, dweight_NK, _ = found
    dweights = Weights(dwi, dwo, None if weights.wv is None else dwv, None, weights.activation)
    return jax.tree.map(lambda dw, w: dw.reshape(w.shape), dweights, weights), dx_NM, dweight_NK


def _matrices(weights: Weights) -> list[jax.Array]:
    """A dense layer's get their axis E only here, or a scan would save a copy of them."""
    wv = jnp.zeros((0, *weights.wi.shape[-2:])) if weights.wv is None else weights.wv
    return [w if w.ndim == 3 else w[None] for w in (weights.wi, wv, weights.wo)]


def _scratch(x_NM: jax.Array, expert_NK: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*expert_NK.shape, x_NM.shape[1]), x_NM.dtype)
