"""The dense feed-forward layer: what one expert computes."""

import jax
from flax import nnx

from gshard_moe.config.model import GATED_ACTIVATIONS, Activation
from gshard_moe.kernels import feed_forward
from gshard_moe.kernels.formula import Weights
from gshard_moe.kernels.products import operand
from gshard_moe.layers.weights import bias, biased, weight
from gshard_moe.sharding import constrain
from gshard_moe.sharding.layout import Axes


class Matrices(nnx.Module):
    """The weights of a feed-forward layer; with `num_experts`, that many of each."""

    def __init__(
        self,
        width: int,
        hidden: int,
        activation: Activation,
        rngs: nnx.Rngs,
        num_experts: int | None = None,
        biases: bool = False,
    ) -> None:
        M, H = width, hidden
        stack = (num_experts,) if num_experts else ()
        stack_axes = ("expert",) if num_experts else ()
        embed = "expert_embed" if num_experts else "weight_embed"

        def widening() -> nnx.Param:
            return weight(rngs, (*stack, M, H), (*stack_axes, embed, "mlp"), fan_in=M)

        self.wi = widening()
        self.wo = weight(rngs, (*stack, H, M), (*stack_axes, "mlp", embed), fan_in=H)
        self.wv = widening() if activation in GATED_ACTIVATIONS else None
        self.bi = bias((*stack, H), (*stack_axes, "mlp")) if biases else None
        self.bo = bias((*stack, M), (*stack_axes, None)) if biases else None
        self.activation = activation

    def matrices(self, like: jax.Array) -> Weights:
        """Ready to multiply the activations `like`."""
        wv, bi = (None if w is None else w[...] for w in (self.wv, self.bi))
        stored = Weights(self.wi[...], self.wo[...], wv, bi, self.activation)
        return jax.tree.map(lambda w: operand(w, like), stored)


class FeedForward(Matrices):
    def __call__(self, x_BLM: jax.Array, axes: Axes = ("batch", "length")) -> jax.Array:
        y_BLM = feed_forward.dense(self.matrices(x_BLM), x_BLM, (*axes, "mlp"))
        return constrain(biased(y_BLM, self.bo), *axes, "embed")
