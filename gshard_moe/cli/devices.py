"""Starting JAX as the flags ask."""

import contextlib
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator

from gshard_moe.cli.flags import Flags, load_plugins


@contextlib.contextmanager
def running_jax(values: Flags, trains_in: str | None = None) -> Iterator[None]:
    """Joins the other processes, if there are any, and leaves together with them.

    `trains_in` is `model.dtype`, for a command that trains.
    """
    import jax

    from gshard_moe.cluster import processes
    from gshard_moe.cluster.compiled import keeping_compiled_programs
    from gshard_moe.cluster.gpus import share_gpus
    from gshard_moe.hardware.cpu import fastest_dtype, keep_freed_memory
    from gshard_moe.kernels.native.library import start_building

    if values.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", values.cpu_devices)
    has_accelerator = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    is_cpu = jax.config.values["jax_platforms"] == "cpu" or not has_accelerator
    if is_cpu:
        keep_freed_memory()
    if processes.join(values.coordinator, values.num_processes, values.process_id):
        _share_terminal(processes.is_leader())
        share_gpus()
    elif is_cpu and trains_in and (values.cpu_devices or 1) == 1:
        # It goes on while the rest is imported, and the text is prepared.
        start_building(fastest_dtype() if trains_in == "auto" else trains_in)
    with keeping_compiled_programs():
        load_plugins(values)
    yield
    processes.on_all()


def _share_terminal(leader: bool) -> None:
    """Only the leader speaks. Gloo prints to stdout, so that is moved away from the results."""
    sys.stdout.flush()
    results = os.dup(1) if leader else os.devnull
    os.dup2(2, 1)
    sys.stdout = open(results, "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)  # noqa: SIM115
    if not leader:
        logging.getLogger("gshard_moe").setLevel(logging.ERROR)
