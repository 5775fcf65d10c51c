"""Measuring free memory, to refuse what cannot fit before it is allocated."""

import resource
from collections.abc import Iterator
from pathlib import Path

import psutil
from jax.sharding import Mesh

from gshard_moe.errors import UserError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_memory(mesh: Mesh, size: float, what: str, remedy: str) -> None:
    """Refuses `what` if it needs `size` bytes on each device, and they are not there."""
    if size > (free := memory_at_hand(mesh)):
        raise UserError(
            f"{what} needs about {format_bytes(size)} on each device, and "
            f"{format_bytes(free)} is at hand. {remedy}"
        )


def memory_at_hand(mesh: Mesh) -> int:
    """The free bytes of a device. Virtual CPU devices share those of their process."""
    devices = mesh.local_devices
    if devices[0].platform != "cpu" and (stats := devices[0].memory_stats()):
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return max(min(_host_limits()), 0) // len(devices)


def format_bytes(size: float) -> str:
    unit = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**unit:,.1f} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][unit]}"


def _host_limits() -> Iterator[int]:
    """The free bytes under each limit: the machine's, the container's and each `ulimit`."""
    swap, used = psutil.swap_memory().free, psutil.Process().memory_info()
    yield psutil.virtual_memory().available + swap
    for path in map(Path, _CONTAINER_LIMITS):
        if path.exists() and (limit := path.read_text().strip()).isdecimal():
            yield int(limit) + swap - used.rss
    taken = {resource.RLIMIT_AS: used.vms, resource.RLIMIT_DATA: getattr(used, "data", 0)}
    for kind, size in taken.items():
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield most - size
