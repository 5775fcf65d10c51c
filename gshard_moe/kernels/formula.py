"""What a feed-forward layer computes, whichever kernel multiplies."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from gshard_moe.config.model import Activation
from gshard_moe.kernels.low_rank import with_adapter
from gshard_moe.sharding import constrain
from gshard_moe.sharding.layout import Axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """A layer's weights. Experts' have a leading axis E. The layer adds the output's bias.

    A matrix may be `Adapted`.
    """

    wi: jax.Array  # [M,H]
    wo: jax.Array  # [H,M]
    wv: jax.Array | None = None  # [M,H]: the linear half of a gated activation
    bi: jax.Array | None = None  # [H]
    activation: Activation = dataclasses.field(default="relu", metadata={"static": True})


def feed_forward(
    product: Callable[[jax.Array, jax.Array], jax.Array],
    weights: Weights,
    x: jax.Array,
    hidden_axes: Axes = (),
    spread: Callable[[jax.Array], jax.Array] = lambda bias: bias,
) -> jax.Array:
    """The layer, with plain, per-expert or ragged products. `spread` gives each row its bias."""

    def widen(w: jax.Array) -> jax.Array:
        h = with_adapter(product, x, w)
        return constrain(h, *hidden_axes) if hidden_axes else h

    hidden = widen(weights.wi)
    if weights.bi is not None:  # its gradient is a long sum, which bfloat16 would round away
        hidden += spread(weights.bi.astype(jnp.float32)).astype(hidden.dtype)
    hidden = _FUNCTIONS[weights.activation](hidden)
    if weights.wv is not None:
        hidden *= widen(weights.wv)
    return with_adapter(product, hidden, weights.wo)


def row_experts(count_E: jax.Array, rows: int) -> jax.Array:
    """The expert of each sorted row, or E after the last."""
    return jnp.searchsorted(jnp.cumsum(count_E), jnp.arange(rows), side="right")


def by_row(count_E: jax.Array, rows: int) -> Callable[[jax.Array], jax.Array]:
    """A `spread` for rows that are sorted by expert."""
    return lambda bias_EH: jnp.take(bias_EH, row_experts(count_E, rows), 0, fill_value=0)


@jax.custom_jvp
def _relu(x: jax.Array) -> jax.Array:
    """A ReLU whose gradient reads the output, which the next product keeps anyway."""
    return jnp.maximum(x, 0)


# XLA would turn `y > 0` into `x > 0`, keep both, and so leave the ReLU out of cuBLAS's epilogue.
_relu.defjvps(lambda dx, y, _: jnp.where(y == 0, 0, dx))

_FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": _relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "swish": jax.nn.silu,
    "swiglu": jax.nn.silu,
    "geglu": jax.nn.gelu,  # with a tanh, as T5 has it
}
