"""The dense feed-forward layer: what one expert computes."""

from collections.abc import Callable
from typing import Literal

import jax
from flax import nnx

from gshard_moe.layers.linear import expert_linear, linear, relu
from gshard_moe.layers.weights import weight
from gshard_moe.sharding import constrain
from gshard_moe.sharding.layout import Axes

Activation = Literal["relu", "swiglu"]
Weights = tuple[jax.Array, ...]  # wi, then wv if the layer is gated, then wo


def feed_forward(
    product: Callable[[jax.Array, jax.Array], jax.Array],
    weights: Weights,
    x: jax.Array,
    hidden_axes: Axes = (),
) -> jax.Array:
    """ReLU or SwiGLU between products of any kind: plain, by expert, or ragged."""
    *inputs, wo = weights
    h, *linear_half = (
        constrain(product(x, w), *hidden_axes) if hidden_axes else product(x, w) for w in inputs
    )
    return product(jax.nn.silu(h) * linear_half[0] if linear_half else relu(h), wo)


def slotted_experts(weights: Weights, x_EGCM: jax.Array) -> jax.Array:
    return feed_forward(expert_linear, weights, x_EGCM, ("expert", "expert_group", None, "mlp"))


class Matrices(nnx.Module):
    """The weights of `feed_forward`; with `experts`, that many of each."""

    def __init__(
        self, width: int, hidden: int, activation: Activation, rngs: nnx.Rngs, *experts: int
    ) -> None:
        M, H = width, hidden
        *stacked, embed = ("expert", "expert_embed") if experts else ("weight_embed",)

        def widening() -> nnx.Param:
            return weight(rngs, (*experts, M, H), (*stacked, embed, "mlp"), fan_in=M)

        self.wi = widening()
        self.wo = weight(rngs, (*experts, H, M), (*stacked, "mlp", embed), fan_in=H)
        self.wv = widening() if activation == "swiglu" else None

    def matrices(self, like: jax.Array) -> Weights:
        found = (w for w in (self.wi, self.wv, self.wo) if w is not None)
        return tuple(w[...].astype(like.dtype) for w in found)


class FeedForward(Matrices):
    def __call__(self, x_BLM: jax.Array, axes: Axes = ("batch", "length")) -> jax.Array:
        y_BLM = feed_forward(linear, self.matrices(x_BLM), x_BLM, (*axes, "mlp"))
        return constrain(y_BLM, *axes, "embed")
