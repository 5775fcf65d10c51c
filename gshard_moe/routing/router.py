"""What a router is given and what it returns, and the routers by name."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax
from flax import nnx

from gshard_moe.config import RoutingConfig
from gshard_moe.plugins import Registry
from gshard_moe.routing.record import Routing

# Each is [G,S], already weighted. The layer sums them over real tokens, and they join the loss.
Losses = dict[str, jax.Array]


class Languages(NamedTuple):
    """The direction of each token's sentence, as `RoutingConfig.language_id` numbers languages."""

    source: jax.Array
    target: jax.Array


class Tokens(NamedTuple):
    """The tokens that an MoE layer routes, in G groups of S.

    Attributes:
      x_GSM: the activations, which are zero where padded.
      logits_GSE: float32 scores from the layer's own gating weights.
      padding_GS: true where padded.
      languages: two arrays of shape [G,S].
      bias_E: the experts' biases under `balance: bias`, or else None.
      train: false in evaluation and decoding.
      uniform: in training, `uniform(n)` gives [G,S,n] random draws. A second call repeats them.
      gate: gives the float32 logits of any vectors [...,M], as it gave those of `x_GSM`.
    """

    x_GSM: jax.Array
    logits_GSE: jax.Array
    padding_GS: jax.Array
    languages: Languages
    bias_E: jax.Array | None
    train: bool
    uniform: Callable[[int], jax.Array]
    gate: Callable[[jax.Array], jax.Array]


class RouterSpec(NamedTuple):
    """The layer that a router is built for."""

    width: int
    num_experts: int
    config: RoutingConfig
    shared_experts: int = 0


class Router(nnx.Module):
    """Decides where tokens go. Any `nnx.Param` that it holds is trained and saved with the model.

    A subclass takes `model.routing.options` as further keyword arguments. One that
    `looks_ahead`, at a group's later tokens, serves only the encoder, and the decoder gets `TopK`.
    """

    uses_languages = True
    looks_ahead = False

    def __init__(self, spec: RouterSpec, rngs: nnx.Rngs) -> None:
        self.config = spec.config
        self.num_experts = spec.num_experts

    @abc.abstractmethod
    def __call__(self, tokens: Tokens, capacity: int | None) -> tuple[Routing, Losses]:
        """`capacity` is each expert's number of slots per group, or None for no limit."""

    def shared_weight(self, tokens: Tokens) -> jax.Array | None:
        """A [G,S] scale for the output of the shared experts. None stands for 1."""
        return None


ROUTERS: Registry[type[Router]] = Registry("router")


def register_router(name: str) -> Callable[[type[Router]], type[Router]]:
    """A class decorator, after which `model.routing.router` can name the class."""
    return ROUTERS.register(name)
