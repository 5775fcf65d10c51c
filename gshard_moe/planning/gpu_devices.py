"""Describing GPUs to XLA, so that it compiles for them without one."""

import importlib.util
import pkgutil
from typing import NamedTuple

import jax
from jax.experimental import topologies

from gshard_moe.errors import UserError
from gshard_moe.planning.topology import Topology

_OLDEST_JAX = (0, 12, 1)  # the oldest that is known to compile without a GPU
_ACCELERATED = "feature_extension: ACCELERATED_FEATURES"


class _Gpu(NamedTuple):
    """What the compiler must know beyond a `Chip`. Sizes are in bytes."""

    capability: str
    cores: int
    fpus_per_core: int
    gigahertz: float
    shared_memory: int  # of one core
    l2_cache: int
    threads_per_core: int = 2048


_AMPERE = _Gpu("major: 8", 108, 64, 1.41, 167_936, 41_943_040)
_HOPPER = _Gpu(f"major: 9 {_ACCELERATED}", 132, 128, 1.98, 233_472, 52_428_800)
_GPUS = {
    "l4": _Gpu("major: 8 minor: 9", 58, 128, 2.04, 102_400, 50_331_648, threads_per_core=1536),
    "a100-40gb": _AMPERE,
    "a100": _AMPERE,
    "h100": _HOPPER,
    "h200": _HOPPER,
    "b200": _Gpu(f"major: 10 {_ACCELERATED}", 148, 128, 1.965, 233_472, 132_644_864),
}


def missing_compiler() -> str | None:
    """Why this installation cannot compile for a GPU, if it cannot."""
    if jax.__version_info__ < _OLDEST_JAX:
        return (
            f"--compile for a GPU needs JAX {'.'.join(map(str, _OLDEST_JAX))} or newer, and this "
            f"is {jax.__version__}. Install it with Python 3.12 or newer: pip install -U '.[cuda]'"
        )
    spec = importlib.util.find_spec("jax_plugins")
    plugins = pkgutil.iter_modules(spec.submodule_search_locations) if spec else ()
    if not any(plugin.name.startswith("xla_cuda") for plugin in plugins):
        return "--compile needs the GPU compiler. Install it: pip install '.[cuda]'"
    return None


def gpu_devices(topology: Topology) -> list[jax.Device]:
    """Devices to compile for, on one switch. They can run nothing."""
    if reason := missing_compiler():
        raise UserError(reason)
    description = topologies.get_topology_desc(
        topology.name,
        "cuda",
        target_config=_target_config(topology),
        topology=f"1x1x{topology.devices}",
    )
    return description.devices


def _target_config(topology: Topology) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    chip, gpu = topology.chip, _GPUS[topology.name]
    return f"""
        platform_name: "CUDA"
        device_description_str: "{chip.kind}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            cuda_compute_capability {{ {gpu.capability} }}
            core_count: {gpu.cores}
            fpus_per_core: {gpu.fpus_per_core}
            clock_rate_ghz: {gpu.gigahertz}
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: {gpu.threads_per_core}
            thread_dim_limit_x: 1024
            thread_dim_limit_y: 1024
            thread_dim_limit_z: 64
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            shared_memory_per_block: 49152
            shared_memory_per_block_optin: {gpu.shared_memory - 1024}
            shared_memory_per_core: {gpu.shared_memory}
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            memory_bandwidth: {round(chip.memory_bandwidth)}
            l2_cache_size: {gpu.l2_cache}
            device_memory_size: {chip.memory}
        }}
    """
