"""Starting JAX as the flags ask."""

from gshard_moe.cli.flags import Flags


def start_jax(values: Flags) -> None:
    import jax

    from gshard_moe.data.cache import cache_root

    if values.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", values.cpu_devices)
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "compiled"))
