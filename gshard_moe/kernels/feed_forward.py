"""The feed-forward layer, dense or over the slots of experts."""

import jax
import jax.numpy as jnp

from gshard_moe.kernels import choice, fused, mixture
from gshard_moe.kernels.formula import Weights, feed_forward
from gshard_moe.kernels.native import products as native
from gshard_moe.kernels.products import expert_linear, linear
from gshard_moe.sharding.layout import Axes


def dense(weights: Weights, x: jax.Array, hidden_axes: Axes) -> jax.Array:
    if mixture.suits(weights, x):
        choices = *x.shape[:-1], 1
        return mixture.mix_experts(weights, x, jnp.ones(choices), jnp.zeros(choices, int))
    if choice.products(x.dtype) == "native":
        return native.as_one_expert(fused.experts, weights, x)
    return feed_forward(linear, weights, x, hidden_axes)


def slotted_experts(weights: Weights, x_EGCM: jax.Array) -> jax.Array:
    if choice.products(x_EGCM.dtype) == "native":
        E, G, C, M = x_EGCM.shape
        y_RM = fused.experts(native.PRODUCTS, weights, x_EGCM.reshape(-1, M), jnp.full(E, G * C))
        return y_RM.reshape(x_EGCM.shape)
    hidden_axes = "expert", "expert_group", None, "mlp"
    return feed_forward(expert_linear, weights, x_EGCM, hidden_axes, lambda b: b[:, None, None])
