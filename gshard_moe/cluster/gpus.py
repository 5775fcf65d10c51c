"""Giving each process GPUs of its own, and noticing those that none uses."""

import ctypes
import functools
import os
from collections.abc import Iterator, Sequence

import jax

from gshard_moe.cluster.processes import on_all, own_index
from gshard_moe.errors import UserError

_CUDA_OF_EXTRA = 13  # the extra `cuda`


def share_gpus() -> None:
    """Divides GPUs among the processes that see them. Call it before JAX opens any.

    Left to JAX, each process would take all that it sees, or under a launcher just one.
    """
    seen = on_all(visible_gpus)

    def take() -> None:
        if seen[own_index()] and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
            own = own_share(seen, own_index())
            jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))

    on_all(take)


def own_share(seen: Sequence[Sequence[str]], index: int) -> range:
    """Which GPUs process `index` takes, as indices into those that it sees."""
    gpus = seen[index]
    sharers = [i for i, theirs in enumerate(seen) if set(theirs) == set(gpus)]
    if not (each := len(gpus) // len(sharers)):
        raise UserError(
            f"{len(sharers)} processes share {len(gpus)} GPU(s) on one host. Start at most one "
            "process for each GPU, or give --cpu_devices."
        )
    first = sharers.index(index) * each
    return range(first, first + each)


def idle_hardware() -> Iterator[str]:
    """Warnings about GPUs and nodes that the job leaves idle. Every process must call it."""
    present = on_all(visible_gpus, lambda seen: len({gpu for own in seen for gpu in own}))
    if present and jax.default_backend() == "cpu":
        yield f"JAX runs on the CPU, and leaves {present} GPU(s) idle. {_why_on_cpu()}"
    elif present > jax.device_count():
        yield (
            f"{present - jax.device_count()} of {present} GPUs are idle. Start a number of "
            "processes on each host that divides its GPUs, and leave JAX_LOCAL_DEVICE_IDS unset."
        )
    if (nodes := int(os.environ.get("SLURM_JOB_NUM_NODES", 1))) > jax.process_count():
        yield (
            f"The Slurm job has {nodes} nodes, but this run has {jax.process_count()} process(es). "
            "Start it with srun, and at least one task on each node."
        )


def _why_on_cpu() -> str:
    version = ctypes.c_int()  # the newest CUDA that the driver runs, as 12040 for 12.4
    if driver := _driver():
        driver.cuDriverGetVersion(ctypes.byref(version))
    if 0 < (major := version.value // 1000) < _CUDA_OF_EXTRA:
        return (
            f"Their driver is for CUDA {major}, and the cuda extra needs driver 580 or newer. "
            "Update the driver, or with driver 525 or newer install '.[cuda12]' instead."
        )
    return (
        "Install its plug-in with pip install '.[cuda]', or set JAX_PLATFORMS=cpu if that is what "
        "you want."
    )


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@functools.cache
def visible_gpus() -> list[str]:
    """The UUIDs of this process's GPUs, in CUDA's order.

    Unlike host names, they show which containers share a GPU.
    """
    platforms = jax.config.values["jax_platforms"] or "cuda"
    if "cuda" not in platforms and "gpu" not in platforms:
        return []
    driver, count = _driver(), ctypes.c_int()
    if not driver or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []

    def uuid(place: int) -> str:
        device, found = ctypes.c_int(), ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(device), place)
        driver.cuDeviceGetUuid_v2(found, device)
        return found.raw.hex()

    return list(map(uuid, range(count.value)))
