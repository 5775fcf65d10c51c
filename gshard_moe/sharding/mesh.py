"""Choosing, checking and building the device mesh."""

import math
from collections.abc import Mapping, Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from gshard_moe.config.layouts import MESH_AXES
from gshard_moe.errors import UserError, suggest

# As in {"data": 2, "expert": 4} or "data=2,expert=4". With None, sizes are chosen.
MeshSizes = Mapping[str, int] | str | None

_ALWAYS = ("data", "expert", "model")


def parse_mesh(text: str) -> dict[str, int]:
    """Reads `data=2,expert=4`."""
    sizes = {}
    for item in text.split(","):
        axis, _, size = (part.strip() for part in item.partition("="))
        if not size.isdecimal() or axis in sizes:
            raise UserError(f"Write a mesh as in data=2,expert=4, each axis once; got '{text}'.")
        sizes[axis] = int(size)
    return sizes


def format_mesh(sizes: Mapping[str, int]) -> str:
    return ",".join(f"{axis}={size}" for axis, size in sizes.items() if size != 1) or "data=1"


def mesh_sizes(
    sizes: MeshSizes,
    device_count: int,
    num_experts: int = 1,
    spread: Mapping[str, int] | None = None,
    slices: int = 1,
) -> dict[str, int]:
    """The size of every axis. Without `sizes`, the axes of `spread` take devices within a slice.

    Each takes a divisor of its number there: experts as many as they can, and the others about the
    square root of all. By default only experts spread.
    """
    default, left = {}, device_count // slices
    for axis, number in ({"expert": num_experts} if spread is None else spread).items():
        most = left if axis == "expert" else max(2, math.isqrt(left))
        default[axis] = max(n for n in range(1, most + 1) if left % n == 0 == number % n)
        left //= default[axis]
    default = _in_order(default | {"data": left * slices})
    if sizes is None:
        return default
    if isinstance(sizes, str):
        sizes = parse_mesh(sizes)
    for axis in sizes.keys() - set(MESH_AXES):
        raise UserError(f"Unknown mesh axis '{axis}'. {suggest(axis, MESH_AXES)}")
    full = _in_order(sizes)
    problems = []
    if (needed := math.prod(full.values())) != device_count:
        problems.append(
            f"it needs {needed} devices and there are {device_count} "
            "(--cpu_devices=N makes virtual ones)"
        )
    if num_experts > 1 and needed and num_experts % full["expert"]:
        problems.append(f"{num_experts} experts do not divide over expert={full['expert']}")
    if full["data"] % slices:
        problems.append(f"only data may cross between the {slices} slices, and it does not divide")
    if problems:
        raise UserError(
            f"The mesh {format_mesh(full)} does not fit: {', and '.join(problems)}. "
            f"--mesh={format_mesh(default)} fits."
        )
    return full


def _in_order(sizes: Mapping[str, int]) -> dict[str, int]:
    return {a: sizes.get(a, 1) for a in MESH_AXES if a in _ALWAYS or sizes.get(a, 1) != 1}


def make_mesh(
    sizes: MeshSizes = None,
    *,
    num_experts: int = 1,
    spread: Mapping[str, int] | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Mesh:
    """A mesh with Auto axes, laid along the physical topology. `sizes` is as the flag `--mesh`."""
    devices = devices or jax.devices()
    slices = len({getattr(d, "slice_index", 0) for d in devices if d.platform == "tpu"}) or 1
    full = mesh_sizes(sizes, len(devices), num_experts, spread, slices)
    data, *rest = full.values()
    if slices == 1:
        grid = mesh_utils.create_device_mesh((data, *rest), devices, allow_split_physical_axes=True)
    else:
        across = (slices, *[1] * len(rest))
        grid = mesh_utils.create_hybrid_device_mesh(
            (data // slices, *rest), across, devices, allow_split_physical_axes=True
        )
    return Mesh(grid, tuple(full))


def target_platform() -> str:
    """Whether the program being traced is for a cpu, a gpu or a tpu, which need not be attached."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()
