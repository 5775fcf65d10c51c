"""The annotations of the GShard and GSPMD papers. None changes a shape or a value."""

import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from gshard_moe.errors import UserError


def current_mesh() -> AbstractMesh:
    """The mesh of the enclosing `jax.set_mesh`; empty without one."""
    mesh = jax.sharding.get_abstract_mesh()
    if AxisType.Explicit in mesh.axis_types:
        raise UserError(
            "Annotations need a mesh with Auto axes, and jax.make_mesh makes Explicit ones. "
            "Use gshard_moe.sharding.make_mesh, or pass axis_types."
        )
    return mesh


def replicate(x: jax.Array) -> jax.Array:
    """Every device of the current mesh holds all of `x`."""
    return x if current_mesh().empty else _annotate(x, PartitionSpec())


def split(x: jax.Array, dim: int, n: int | None = None) -> jax.Array:
    """Cuts `x` into `n` parts along `dim`; by default, one for each device of the current mesh."""
    if not -x.ndim <= dim < x.ndim:
        raise UserError(f"Cannot split dimension {dim} of a tensor of shape {x.shape}.")
    mesh = current_mesh()
    if mesh.empty:
        return x
    for count in range(len(mesh.axis_names) + 1):
        for axes in itertools.combinations(mesh.axis_names, count):
            if math.prod(mesh.shape[axis] for axis in axes) == (mesh.size if n is None else n):
                return _annotate(x, PartitionSpec(*[None] * (dim % x.ndim), axes or None))
    raise UserError(
        f"No axes of the mesh {dict(mesh.shape)} multiply to {n} parts. "
        "Change the mesh, or name the devices with shard()."
    )


def shard(x: jax.Array, assignment: ArrayLike) -> jax.Array:
    """Tiles `x` like `assignment`, an array of device ids of the same rank.

    Under an assignment of shape [1,2,4], a tensor of shape [3,16,64] has parts [3,8,16].
    """
    return mesh_split(x, assignment, range(np.ndim(assignment)))


def mesh_split(x: jax.Array, mesh: Mesh | ArrayLike, dims_mapping: Sequence[int]) -> jax.Array:
    """Splits dimension i of `x` over dimension `dims_mapping[i]` of `mesh`; -1 leaves it whole.

    `mesh` is a `Mesh` or an array of device ids. Inside `jax.jit`, JAX needs one order of devices
    for all tensors.
    """
    if not isinstance(mesh, Mesh):
        mesh = _mesh_of_ids(np.asarray(mesh))
    used = [dim for dim in dims_mapping if dim != -1]
    if len(dims_mapping) != x.ndim:
        raise UserError(f"A tensor of shape {x.shape} has not {len(dims_mapping)} dimensions.")
    if len(set(used)) < len(used) or not all(0 <= dim < mesh.devices.ndim for dim in used):
        raise UserError(
            f"dims_mapping {list(dims_mapping)} must hold -1 or dimensions of a mesh of shape "
            f"{mesh.devices.shape}, each at most once."
        )
    spec = PartitionSpec(*(None if dim == -1 else mesh.axis_names[dim] for dim in dims_mapping))
    return _annotate(x, spec, Mesh(mesh.devices, mesh.axis_names))


def _mesh_of_ids(ids: np.ndarray) -> Mesh:
    devices = {device.id: device for device in jax.devices()}
    if len(set(ids.flat)) < ids.size or not set(ids.flat) <= devices.keys():
        raise UserError(f"{ids.tolist()} must hold distinct device ids out of {sorted(devices)}.")
    grid = np.array([devices[i] for i in ids.flat]).reshape(ids.shape)
    return Mesh(grid, tuple(f"dim{i}" for i in range(ids.ndim)))


def _annotate(x: jax.Array, spec: PartitionSpec, mesh: Mesh | None = None) -> jax.Array:
    if isinstance(x, jax.core.Tracer):
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec) if mesh else spec)
    # The compiler pads uneven parts inside a program, but a stored array cannot have them.
    mesh = mesh or jax.sharding.get_mesh()
    return jax.device_put(x, NamedSharding(mesh, keep_even(spec, x.shape, mesh)))


def keep_even(
    spec: PartitionSpec, shape: Sequence[int], mesh: Mesh | AbstractMesh
) -> PartitionSpec:
    """`spec` without the splits that do not divide their dimension."""
    return PartitionSpec(
        *(
            axes if size % part_count(axes, mesh) == 0 else None
            for axes, size in zip(spec, shape, strict=False)
        )
    )


def part_count(axes: str | Sequence[str] | None, mesh: Mesh | AbstractMesh) -> int:
    """The number of parts into which one entry of a `PartitionSpec` cuts its dimension."""
    return math.prod(mesh.shape[axis] for axis in ([axes] if isinstance(axes, str) else axes or ()))
