"""The dense feed-forward layer: what one expert computes."""

from typing import Literal

import jax
from flax import nnx

from gshard_moe.kernels import feed_forward
from gshard_moe.kernels.fused import Weights
from gshard_moe.kernels.products import operand
from gshard_moe.layers.weights import weight
from gshard_moe.sharding import constrain
from gshard_moe.sharding.layout import Axes

Activation = Literal["relu", "swiglu"]


class Matrices(nnx.Module):
    """The weights of a feed-forward layer; with `num_experts`, that many of each."""

    def __init__(
        self,
        width: int,
        hidden: int,
        activation: Activation,
        rngs: nnx.Rngs,
        num_experts: int | None = None,
    ) -> None:
        M, H = width, hidden
        stack = (num_experts,) if num_experts else ()
        stack_axes = ("expert",) if num_experts else ()
        embed = "expert_embed" if num_experts else "weight_embed"

        def widening() -> nnx.Param:
            return weight(rngs, (*stack, M, H), (*stack_axes, embed, "mlp"), fan_in=M)

        self.wi = widening()
        self.wo = weight(rngs, (*stack, H, M), (*stack_axes, "mlp", embed), fan_in=H)
        self.wv = widening() if activation == "swiglu" else None

    def matrices(self, like: jax.Array) -> Weights:
        """Ready to multiply the activations `like`."""
        stored = Weights(self.wi[...], self.wo[...], None if self.wv is None else self.wv[...])
        return jax.tree.map(lambda w: operand(w, like), stored)


class FeedForward(Matrices):
    def __call__(self, x_BLM: jax.Array, axes: Axes = ("batch", "length")) -> jax.Array:
        y_BLM = feed_forward.dense(self.matrices(x_BLM), x_BLM, (*axes, "mlp"))
        return constrain(y_BLM, *axes, "embed")
