"""What the processor can do, and settings that make XLA's CPU backend faster."""

import ctypes
import functools
import platform
from pathlib import Path

import jax

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # from Linux on x86-64


def keep_freed_memory() -> None:
    """Stops glibc from unmapping a step's scratch memory, only to fault it in at the next step.

    It affects the whole process, and must come before JAX starts its threads.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1):
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """Gives the system what `keep_freed_memory` has kept, when other work is to follow."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def multiplies_bfloat16() -> bool:
    """Whether the processor has bfloat16 instructions, as Zen 4 and Sapphire Rapids do."""
    return _has("avx512_bf16")


@functools.cache
def may_use_amx() -> bool:
    """Asks Linux to let this process use Intel's matrix unit."""
    if not _has("amx_bf16"):
        return False
    return ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0


@functools.cache
def _has(feature: str) -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and feature in info.read_text()


def fastest_dtype() -> str:
    return "bfloat16" if multiplies_bfloat16() else "float32"


@functools.cache
def library_options(native: bool) -> dict[str, str | bool]:
    """Compiler options that limit XLA's use of the YNNPACK library, if this XLA has them.

    Eigen's float32 products are faster than YNNPACK's. With the `native` kernels, XLA's own
    reductions are faster too.
    """
    kinds = "" if native else "LIBRARY_FUSION_TYPE_REDUCE"
    options: dict[str, str | bool] = {"xla_cpu_experimental_ynn_fusion_type": kinds}
    try:
        jax.jit(lambda: None).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options
