"""Weights as a checkpoint holds them in bfloat16 or int8, and the way back to float32.

Only the matrices that decoding reduces are reduced here, and in the same way. In int8, the weight
`NAME` is stored as `NAME.integers` and `NAME.scale`.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from gshard_moe.kernels.quantization import Quantized, quantize
from gshard_moe.layers.weights import summed_axis
from gshard_moe.sharding.placement import shardings


def to_stored(weights: Any, precision: str) -> Any:
    if precision == "float32" or _is_reduced(weights):
        return weights
    reduce = functools.partial(at_precision, precision=precision)
    return jax.jit(reduce, out_shardings=shardings(stored_shapes(weights, precision)))(weights)


def stored_shapes(shapes: Any, precision: str) -> Any:
    """The shape, type and sharding of each array of `to_stored`."""

    def outline(path: Any, weight: Any) -> Any:
        axis, sharding = summed_axis(path), weight.sharding
        if axis is None:
            return weight
        values = jax.ShapeDtypeStruct(weight.shape, jnp.dtype(precision), sharding=sharding)
        if precision == "bfloat16":
            return values
        shape = list(weight.shape)
        spec = [*sharding.spec, *[None] * (len(shape) - len(sharding.spec))]
        shape[axis], spec[axis] = 1, None
        of_scale = NamedSharding(sharding.mesh, PartitionSpec(*spec))
        scale: Any = jax.ShapeDtypeStruct(tuple(shape), jnp.float32, sharding=of_scale)
        return Quantized(values, scale)  # type: ignore[arg-type]

    if precision == "float32" or _is_reduced(shapes):
        return shapes
    return jax.tree.map_with_path(outline, shapes)


def from_stored(stored: Any, shapes: Any) -> Any:
    """The weights that `shapes` describes: in float32, unless those are `stored_shapes`."""
    return jax.tree.map(_widened, shapes, stored)


def read_float32(name: str, stored: Collection[str], read: Callable[[str], Any]) -> np.ndarray:
    """One weight, of a checkpoint that has the arrays `stored`."""
    if name in stored:
        return _float32(read(name))
    return _float32(Quantized(*(read(f"{name}.{field}") for field in ("integers", "scale"))))


def at_precision(weights: Any, precision: str) -> Any:
    """`to_stored`, within a compiled function."""

    def reduced(path: Any, weight: jax.Array) -> jax.Array | Quantized:
        if (axis := summed_axis(path)) is None:
            return weight
        return quantize(weight, axis) if precision == "int8" else weight.astype(precision)

    return jax.tree.map_with_path(reduced, weights)


def _is_reduced(weights: Any) -> bool:
    return any(w.dtype != jnp.float32 for w in jax.tree.leaves(weights))


def _widened(shape: Any, stored: Any) -> jax.Array:
    """Converts to float32 on the host, shard by shard, so that opening a model compiles nothing."""
    if not isinstance(stored, Quantized) and stored.dtype == shape.dtype:
        return stored
    shards = []
    for device in shape.sharding.addressable_devices:
        own = jax.tree.map(functools.partial(_shard_on, device), stored)
        shards.append(jax.device_put(_float32(own), device))
    return jax.make_array_from_single_device_arrays(shape.shape, shape.sharding, shards)


def _shard_on(device: Any, array: jax.Array) -> np.ndarray:
    [shard] = (shard for shard in array.addressable_shards if shard.device == device)
    return np.asarray(shard.data)


def _float32(stored: Any) -> np.ndarray:
    return np.asarray(stored.restored() if isinstance(stored, Quantized) else stored, np.float32)
