"""The feed-forward layer, dense or over the slots of experts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from gshard_moe.kernels import choice, fused
from gshard_moe.kernels.fused import Weights
from gshard_moe.kernels.native import products as native
from gshard_moe.kernels.products import expert_linear, linear
from gshard_moe.sharding import constrain
from gshard_moe.sharding.layout import Axes


def dense(weights: Weights, x: jax.Array, hidden_axes: Axes) -> jax.Array:
    if choice.products(x.dtype) == "native":
        return native.as_one_expert(fused.experts, weights, x)
    return reference(linear, weights, x, hidden_axes)


def slotted_experts(weights: Weights, x_EGCM: jax.Array) -> jax.Array:
    if choice.products(x_EGCM.dtype) == "native":
        E, G, C, M = x_EGCM.shape
        y_RM = fused.experts(native.PRODUCTS, weights, x_EGCM.reshape(-1, M), jnp.full(E, G * C))
        return y_RM.reshape(x_EGCM.shape)
    return reference(expert_linear, weights, x_EGCM, ("expert", "expert_group", None, "mlp"))


def reference(
    product: Callable[[jax.Array, jax.Array], jax.Array],
    weights: Weights,
    x: jax.Array,
    hidden_axes: Axes = (),
) -> jax.Array:
    """ReLU or SwiGLU between products of any kind: plain, by expert, or ragged."""

    def widen(w: jax.Array) -> jax.Array:
        h = product(x, w)
        return constrain(h, *hidden_axes) if hidden_axes else h

    if weights.wv is None:
        hidden = _relu(widen(weights.wi))
    else:
        hidden = jax.nn.silu(widen(weights.wi)) * widen(weights.wv)
    return product(hidden, weights.wo)


@jax.custom_jvp
def _relu(x: jax.Array) -> jax.Array:
    """Its gradient reads the output, which the next product keeps anyway, and not the input."""
    return jnp.maximum(x, 0)


_relu.defjvps(lambda dx, y, _: jnp.where(y > 0, dx, 0))
