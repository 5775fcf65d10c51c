"""Parameters that know their logical axes."""

from typing import Any

import jax
from flax import nnx

from gshard_moe.sharding.layout import Axes


def weight(rngs: nnx.Rngs, shape: tuple[int, ...], axes: Axes, fan_in: int) -> nnx.Param:
    """Uniform float32 values of variance `1 / fan_in`."""
    limit = (3 / fan_in) ** 0.5
    value = jax.random.uniform(rngs.params(), shape, minval=-limit, maxval=limit)
    # Our own metadata key: Flax would demand a mesh for its `out_sharding`.
    return nnx.Param(value, logical_axes=tuple(axes))


def replicate_by_default(module: nnx.Module) -> None:
    """Lets a plug-in use plain Flax parameters, which name no logical axes."""
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable) and "logical_axes" not in node.get_metadata():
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
