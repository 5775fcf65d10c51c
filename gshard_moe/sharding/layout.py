"""Annotations by logical axes. Layers name what a dimension means; the layout says where it is."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from gshard_moe.config import ShardingConfig
from gshard_moe.config.layouts import Rules, conflict
from gshard_moe.errors import UserError, suggest
from gshard_moe.sharding.annotations import current_mesh, keep_even, part_count

Axes = Sequence[str | None]


class _Scope(NamedTuple):
    layout: ShardingConfig
    part: str | None = None  # of the model, while it is being traced


_current = jax.make_user_context(_Scope(ShardingConfig()))


def use_layout(layout: str | ShardingConfig) -> contextlib.AbstractContextManager[Any]:
    """Inside this context, logical axes follow `layout` and not the default, `gshard`."""
    config = ShardingConfig.checked({"layout": layout}) if isinstance(layout, str) else layout
    return _current(_Scope(config))


def in_part(part: str) -> contextlib.AbstractContextManager[Any]:
    """Adds the rules that the layout has for the `encoder`, the `decoder` or the `embeddings`."""
    return _current(_Scope(current_layout(), part))


def current_layout() -> ShardingConfig:
    return _current.value.layout


def with_current_rules(function: Callable[..., Any]) -> Callable[..., Any]:
    """Binds the layout to a function that JAX traces later, as in a custom backward pass."""
    value = _current.value

    def bound(*args: Any) -> Any:
        with _current(value):
            return function(*args)

    return bound


def partition_spec(axes: Axes, mesh: Mesh | AbstractMesh, rules: Rules) -> PartitionSpec:
    """Resolves logical axes. Mesh axes that `mesh` lacks, or has once, split nothing."""
    names = tuple(filter(None, axes))
    for name in names:
        if name not in rules:
            raise UserError(f"Unknown logical axis '{name}'. {suggest(name, rules)}")
    if reason := conflict(names, rules):
        raise UserError(f"In a tensor with axes {tuple(axes)}, {reason}.")

    def splitting(name: str | None) -> tuple[str, ...] | None:
        wanted = rules[name] if name else ()
        return tuple(axis for axis in wanted if mesh.shape.get(axis, 1) > 1) or None

    return PartitionSpec(*map(splitting, axes))


def mesh_axes(name: str) -> Any:
    """The mesh axes that split a logical axis now, as an entry of a `PartitionSpec`."""
    return _spec([name])[0]


def shard_count(name: str) -> int:
    """The number of parts into which the current mesh cuts a logical axis."""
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
        in_specs = tuple(map(_spec, in_axes))
        out_spec = _spec(out_axes)
        on_devices = jax.shard_map(function, in_specs=in_specs, out_specs=out_spec, check_vma=check)
        return on_devices(*args)

    return region


def recomputed_manual(
    function: Callable[..., jax.Array], in_axes: Sequence[Axes], out_axes: Axes
) -> Callable[..., jax.Array]:
    """An unchecked `manual` region that may be differentiated inside a pipeline's `vmap`.

    JAX's own backward pass sums over every mesh axis that the region does not name, and so would
    mix the stages. This one runs `function` again, and sums only over the axes of the result.
    """
    specs = tuple(map(_spec, in_axes))
    out_spec = _spec(out_axes)
    region = jax.custom_vjp(manual(function, in_axes, out_axes, check=False))

    def summed(grad: jax.Array, spec: PartitionSpec) -> jax.Array:
        """Sums over the mesh axes that split the result but not this argument."""
        axes = [axis for axis in _mesh_axes_of(out_spec) if axis not in _mesh_axes_of(spec)]
        return jax.lax.psum(grad, tuple(axes))

    def backward(args: tuple[Any, ...], dy: jax.Array) -> tuple[jax.Array | None, ...]:
        grad_specs = {i: specs[i] for i, x in enumerate(args) if _has_gradient(x)}

        def local(dy: jax.Array, *args: Any) -> dict[int, jax.Array]:
            _, pullback = jax.vjp(function, *args)
            grads = pullback(dy)
            return {i: summed(grads[i], spec) for i, spec in grad_specs.items()}

        in_specs = (out_spec, *specs)
        on_devices = jax.shard_map(local, in_specs=in_specs, out_specs=grad_specs, check_vma=False)
        grads = on_devices(dy, *args)
        return tuple(grads.get(i) for i in range(len(args)))

    region.defvjp(lambda *args: (region(*args), args), backward)
    return region


def _has_gradient(x: jax.Array | None) -> bool:
    return x is not None and jnp.issubdtype(x.dtype, jnp.floating)


def _mesh_axes_of(spec: PartitionSpec) -> list[str]:
    return jax.tree.leaves(tuple(spec))


def _spec(axes: Axes) -> PartitionSpec:
    layout, part = _current.value
    return partition_spec(axes, current_mesh(), layout.rules_of(part))
