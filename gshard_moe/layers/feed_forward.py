"""The dense feed-forward layer: what one expert computes."""

import jax
from flax import nnx

from gshard_moe.layers.linear import linear, relu
from gshard_moe.layers.weights import weight
from gshard_moe.sharding import constrain


class FeedForward(nnx.Module):
    def __init__(self, width: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.wi = weight(rngs, (width, hidden), ("embed", "mlp"), fan_in=width)
        self.wo = weight(rngs, (hidden, width), ("mlp", "embed"), fan_in=hidden)

    def __call__(self, x_BLM: jax.Array) -> jax.Array:
        h_BLH = constrain(linear(x_BLM, self.wi[...]), "batch", "length", "mlp")
        y_BLM = linear(relu(h_BLH), self.wo[...])
        return constrain(y_BLM, "batch", "length", "embed")
