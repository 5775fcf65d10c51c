"""Parameters that know their logical axes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from gshard_moe.errors import UserError
from gshard_moe.sharding.layout import Axes


def weight(rngs: nnx.Rngs, shape: tuple[int, ...], axes: Axes, fan_in: int) -> nnx.Param:
    """Uniform float32 values of variance `1 / fan_in`."""
    limit = (3 / fan_in) ** 0.5
    value = jax.random.uniform(rngs.params(), shape, minval=-limit, maxval=limit)
    # Our own metadata key: Flax would demand a mesh for its `out_sharding`.
    return nnx.Param(value, logical_axes=tuple(axes))


def bias(shape: tuple[int, ...], axes: Axes) -> nnx.Param:
    return nnx.Param(jnp.zeros(shape), logical_axes=tuple(axes))


def biased(x: jax.Array, own: nnx.Param | None) -> jax.Array:
    """`x` plus a bias, if the architecture has one."""
    return x if own is None else x + own[...].astype(x.dtype)


def adopt_weights(module: nnx.Module) -> None:
    """Lets a router use plain Flax parameters. They name no logical axes, and are replicated."""
    for path, node in nnx.iter_graph(module):
        if not isinstance(node, nnx.Variable):
            continue
        if not (isinstance(node, nnx.Param) and node.dtype == jnp.float32):
            raise UserError(
                f"{type(module).__name__}.{'.'.join(map(str, path))} is no float32 nnx.Param, and "
                "all of a router's state is trained. Read a fixed one through stop_gradient, and "
                "draw random numbers with tokens.uniform."
            )
        if "logical_axes" not in node.get_metadata():
            node.set_metadata(logical_axes=(None,) * node.ndim)


def split_weights(module: nnx.Module) -> tuple[nnx.GraphDef, dict[Any, Any]]:
    """The structure and a plain tree of arrays, which `nnx.merge` joins again."""
    graph, state = nnx.split(module)
    return graph, nnx.to_pure_dict(state)


def weight_axes(module: nnx.Module) -> dict[Any, Any]:
    """A tuple of logical axes for each array of `split_weights`."""

    def axes(param: Any) -> tuple[str | None, ...]:
        own = param.get_metadata()["logical_axes"]
        return ("layer",) * (len(param.shape) - len(own)) + own

    return nnx.to_pure_dict(nnx.state(module), axes)


def summed_axis(path: Sequence[Any]) -> int | None:
    """The axis that the product of a matrix sums over, given its path in `split_weights`.

    None for what stays in float32 at every precision: norms, biases, gates and routers. Exports
    are stored by this rule, so a change to it is a change of format.
    """
    *owners, name = (getattr(entry, "key", entry) for entry in path)
    if "router" in owners:
        return None
    if name in ("wq", "wk", "wv", "wi", "wo"):
        return -2
    return -1 if owners[0].endswith("embedding") and name in ("table", "output") else None
