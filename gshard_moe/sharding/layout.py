"""Annotations by logical axes. Layers name what a dimension means; the layout says where it is."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from gshard_moe.config import ShardingConfig
from gshard_moe.config.layouts import Rules, conflict
from gshard_moe.errors import UserError, suggest
from gshard_moe.sharding.annotations import current_mesh, keep_even, part_count

Axes = Sequence[str | None]

_current = jax.make_user_context((ShardingConfig(), None))  # with the part being traced


def use_layout(layout: str | ShardingConfig) -> contextlib.AbstractContextManager[Any]:
    """Inside this context, logical axes follow `layout` and not the default, `gshard`."""
    config = ShardingConfig.checked({"layout": layout}) if isinstance(layout, str) else layout
    return _current((config, None))


def in_part(part: str) -> contextlib.AbstractContextManager[Any]:
    """Adds the rules that the layout has for the `encoder`, the `decoder` or the `embeddings`."""
    return _current((current_layout(), part))


def current_layout() -> ShardingConfig:
    return _current.value[0]


def with_current_rules(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that JAX traces later, as in a custom backward pass."""
    value = _current.value

    def bound(*args: Any) -> Any:
        with _current(value):
            return function(*args)

    return bound


def partition_spec(axes: Axes, mesh: Mesh | AbstractMesh, rules: Rules) -> PartitionSpec:
    """Resolves logical axes. Mesh axes that `mesh` lacks, or has once, split nothing."""
    names = tuple(filter(None, axes))
    for name in set(names) - rules.keys():
        raise UserError(f"Unknown logical axis '{name}'. {suggest(name, rules)}")
    if reason := conflict(names, rules):
        raise UserError(f"In a tensor with axes {tuple(axes)}, {reason}.")
    splitting = {axis for axis, size in mesh.shape.items() if size > 1}
    return PartitionSpec(
        *(tuple(a for a in (rules[n] if n else ()) if a in splitting) or None for n in axes)
    )


def mesh_axes(name: str) -> Any:
    """Those that split a logical axis now, as an entry of a `PartitionSpec`."""
    return _spec([name])[0]


def shard_count(name: str) -> int:
    """Into how many parts the current mesh cuts a logical axis."""
    return part_count(mesh_axes(name), current_mesh())


def if_even(name: str, size: int) -> str | None:
    """`name`, unless its parts would be unequal, which a manual region cannot have."""
    return None if size % shard_count(name) else name


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Names the dimensions of `x`. Does nothing without a mesh."""
    if len(axes) != x.ndim:
        raise UserError(f"The axes {axes} do not match a tensor of shape {x.shape}.")
    mesh, spec = current_mesh(), _spec(axes)
    if mesh.size <= 1:
        return x
    return jax.lax.with_sharding_constraint(x, keep_even(spec, x.shape, mesh))


def manual(
    function: Callable[..., jax.Array], in_axes: Sequence[Axes], out_axes: Axes, check: bool = True
) -> Callable[..., jax.Array]:
    """A manual region: `function` runs on each device, on that device's part of each argument.

    `check` has JAX verify that the result is the same wherever `out_axes` replicate it.
    """

    def region(*args: Any) -> jax.Array:
        if current_mesh().size <= 1:
            return function(*args)
        specs: dict[str, Any] = {
            "in_specs": tuple(map(_spec, in_axes)),
            "out_specs": _spec(out_axes),
        }
        return jax.shard_map(function, **specs, check_vma=check)(*args)

    return region


def recomputed_manual(
    function: Callable[..., jax.Array], in_axes: Sequence[Axes], out_axes: Axes
) -> Callable[..., jax.Array]:
    """An unchecked `manual` region that may be differentiated inside a pipeline's `vmap`.

    JAX's own backward pass sums over every mesh axis that the region does not name, and so would
    mix the stages. This one runs `function` again, and sums only over the axes of the result.
    """
    specs, out_spec = tuple(map(_spec, in_axes)), _spec(out_axes)
    region = jax.custom_vjp(manual(function, in_axes, out_axes, check=False))

    def backward(args: tuple[jax.Array, ...], dy: jax.Array) -> tuple[jax.Array | None, ...]:
        real = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)]

        def local(dy: jax.Array, *args: jax.Array) -> dict[int, jax.Array]:
            grads, named = jax.vjp(function, *args)[1](dy), jax.tree.leaves(tuple(out_spec))
            others = ([a for a in named if a not in jax.tree.leaves(tuple(s))] for s in specs)
            return {
                i: jax.lax.psum(grads[i], tuple(axes)) for i, axes in enumerate(others) if i in real
            }

        grads = jax.shard_map(
            local,
            in_specs=(out_spec, *specs),
            out_specs={i: specs[i] for i in real},
            check_vma=False,
        )(dy, *args)
        return tuple(map(grads.get, range(len(args))))

    region.defvjp(lambda *args: (region(*args), args), backward)
    return region


def _spec(axes: Axes) -> PartitionSpec:
    config, part = _current.value
    return partition_spec(axes, current_mesh(), config.rules_of(part))
