"""LoRA's adapters: a tree like that of the weights, with an `a` and a `b` for each adapted one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from gshard_moe.config.run import LoraConfig
from gshard_moe.kernels.low_rank import Adapted
from gshard_moe.layers.weights import summed_axis
from gshard_moe.sharding.layout import Axes

_Path = tuple[Any, ...]


def adapter_outline(weights: Any, axes: Any, lora: LoraConfig) -> tuple[Any, Any]:
    """The adapters' shapes, and their logical axes, for weights with these."""
    shapes, names, flat = {}, {}, flatten_dict(weights)
    for path, own in flatten_dict(axes).items():
        if _part(path, own) not in lora.parts:
            continue
        *stack, inputs, outputs = flat[path].shape
        for name, shape in ("a", (inputs, lora.rank)), ("b", (lora.rank, outputs)):
            shapes[*path, name] = jax.ShapeDtypeStruct((*stack, *shape), jnp.float32)
        names[*path, "a"], names[*path, "b"] = (*own[:-1], None), (*own[:-2], None, own[-1])
    return unflatten_dict(shapes), unflatten_dict(names)


def initial_adapters(shapes: Any, key: jax.Array) -> Any:
    """One matrix of each is zero, so that training starts from the model as it is."""
    adapters = {}
    for i, (path, x) in enumerate(flatten_dict(shapes).items()):
        drawn, width = ("b", x.shape[-1]) if _is_table(path) else ("a", x.shape[-2])
        limit = width**-0.5 if path[-1] == drawn else 0
        own = jax.random.fold_in(key, i)
        adapters[path] = jax.random.uniform(own, x.shape, minval=-limit, maxval=limit)
    return unflatten_dict(adapters)


def with_adapters(frozen: Any, adapters: Any, scale: float) -> Any:
    """Weights to train with. Only a table, whose rows are looked up, is merged with its adapter."""

    def join(path: _Path, w: Any, a: jax.Array, b: jax.Array) -> Any:
        return _sum(w, a, scale * b) if _is_table(path) else Adapted(w, a, scale * b)

    return _each_adapted(join, frozen, adapters)


def merged(frozen: Any, adapters: Any, scale: float) -> Any:
    """Plain float32 weights, which give the same results."""
    whole = _each_adapted(lambda _, w, a, b: _sum(w, a, scale * b), frozen, adapters)
    return unflatten_dict({k: w[...].astype(jnp.float32) for k, w in flatten_dict(whole).items()})


def _sum(w: Any, a: jax.Array, b: jax.Array) -> jax.Array:
    return w[...] + jnp.matmul(a, b, precision="highest")


def _each_adapted(join: Callable[..., Any], frozen: Any, adapters: Any) -> Any:
    weights, parts = flatten_dict(frozen), flatten_dict(adapters)
    for path in weights:
        if (*path, "a") in parts:
            weights[path] = join(path, weights[path], parts[*path, "a"], parts[*path, "b"])
    return unflatten_dict(weights)


def _part(path: _Path, axes: Axes) -> str | None:
    """The name in `train.lora.parts` that covers a weight. Norms, biases and routers have none."""
    if summed_axis(path) is None:
        return None
    if _is_table(path):
        return "embeddings"
    if "feed_forward" not in path:
        return "attention"
    return "experts" if "expert" in axes or "shared" in path else "feed_forward"


def _is_table(path: _Path) -> bool:
    return path[0].endswith("embedding")
