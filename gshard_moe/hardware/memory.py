"""Measuring free memory, to refuse what cannot fit before it is allocated."""

import resource
from collections.abc import Iterator
from pathlib import Path

import psutil
from jax.sharding import Mesh

from gshard_moe.errors import TooLarge

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def require_memory(mesh: Mesh, size: float, what: str, remedy: str) -> None:
    """Refuses `what` if it needs `size` bytes on each device, and they are not there."""
    if size > (free := memory_at_hand(mesh)):
        raise TooLarge(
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
    """The free bytes under each limit: the machine's, each cgroup's and each `ulimit`."""
    swap, used = psutil.swap_memory().free, psutil.Process().memory_info()
    yield psutil.virtual_memory().available + swap
    for limit in _cgroup_limits():
        yield limit + swap - used.rss
    taken = {resource.RLIMIT_AS: used.vms, resource.RLIMIT_DATA: getattr(used, "data", 0)}
    for kind, size in taken.items():
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield most - size


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's cgroup and of those above it, where Slurm sets `--mem`."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2
            root, file = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, file = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(name.lstrip("/"))
        for group in own, *own.parents:
            if (limit := _read(root / group / file).strip()).isdecimal():
                yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # a container may see only its own cgroup, as the root
        return ""
