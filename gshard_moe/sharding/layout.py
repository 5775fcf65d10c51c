"""Logical axes, and the rules that map them to mesh axes.

Layers name what a dimension means; only this table knows where it lives.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from gshard_moe.errors import UserError, suggest
from gshard_moe.sharding.annotations import current_mesh, keep_even, part_count

Axes = Sequence[str | None]

RULES: dict[str, tuple[str, ...]] = {
    # Outside the experts, the `expert` axis is one more data axis.
    "batch": ("data", "expert"),
    "group": ("data", "expert"),
    # Inside them it holds the experts, and groups keep only the `data` axis.
    "expert": ("expert",),
    "expert_group": ("data",),
    "heads": ("model",),
    "mlp": ("model",),
    "vocab": ("model",),
    "embed": (),
    "length": (),
    "layer": (),
}


def partition_spec(axes: Axes, mesh: Mesh | AbstractMesh) -> PartitionSpec:
    """Resolves logical axes. Mesh axes that `mesh` lacks count as having size 1."""
    owners: dict[str, str] = {}
    for name in filter(None, axes):
        if name not in RULES:
            raise UserError(f"Unknown logical axis '{name}'. {suggest(name, RULES)}")
        for axis in RULES[name]:
            if axis in owners:
                raise UserError(
                    f"In a tensor with axes {tuple(axes)}, both '{owners[axis]}' and '{name}' "
                    f"are split over the mesh axis '{axis}'."
                )
            owners[axis] = name
    return PartitionSpec(
        *(
            tuple(a for a in (RULES[name] if name else ()) if a in mesh.axis_names) or None
            for name in axes
        )
    )


def named_sharding(axes: Axes, shape: Sequence[int], mesh: Mesh) -> NamedSharding:
    """Where a stored array lies. A dimension that does not divide evenly stays whole."""
    return NamedSharding(mesh, keep_even(partition_spec(axes, mesh), shape, mesh))


def shard_count(name: str, mesh: Mesh | AbstractMesh | None = None) -> int:
    """Into how many parts `mesh`, or else the current one, cuts a logical axis."""
    mesh = mesh or current_mesh()
    return part_count(partition_spec([name], mesh)[0], mesh)


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Names the dimensions of `x`. Does nothing without a mesh."""
    if len(axes) != x.ndim:
        raise UserError(f"The axes {axes} do not match a tensor of shape {x.shape}.")
    mesh = current_mesh()
    spec = partition_spec(axes, mesh)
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
        mesh = current_mesh()
        if mesh.size <= 1:
            return function(*args)
        in_specs = tuple(partition_spec(axes, mesh) for axes in in_axes)
        out_specs = partition_spec(out_axes, mesh)
        return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=check)(
            *args
        )

    return region


def put_rows(arrays: Any, mesh: Mesh) -> Any:
    """Spreads host arrays, which every process holds whole, over the mesh by their rows."""

    def put(x: np.ndarray) -> jax.Array:
        sharding = named_sharding(["batch"], x.shape, mesh)
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return jax.tree.map(put, arrays)
