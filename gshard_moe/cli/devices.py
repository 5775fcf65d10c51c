"""Starting JAX as the flags ask."""

import importlib.util

from gshard_moe.cli.flags import Flags


def start_jax(values: Flags) -> None:
    import jax

    from gshard_moe.data.cache import cache_root
    from gshard_moe.sharding.cpu import keep_freed_memory

    has_accelerator = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if values.cpu_devices or jax.config.jax_platforms == "cpu" or not has_accelerator:
        keep_freed_memory()
    if values.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", values.cpu_devices)
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "compiled"))
