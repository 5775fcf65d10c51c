"""Where JAX keeps the programs that it has compiled."""

import contextlib
import hashlib
import logging
import socket
import uuid
from collections.abc import Iterator

import jax
import numpy as np
from etils import epath
from jax._src import cache_key

from gshard_moe.cluster.processes import is_leader, on_all, on_leader
from gshard_moe.errors import RunError
from gshard_moe.storage.buckets import is_in_bucket
from gshard_moe.storage.cache import cache_root
from gshard_moe.storage.paths import as_path

log = logging.getLogger(__name__)

_ENABLED = "jax_enable_compilation_cache"


@contextlib.contextmanager
def keeping_compiled_programs() -> Iterator[None]:
    """Turns on JAX's compilation cache.

    With several processes it is off during the block. Afterwards they open their devices, and turn
    it on if all of them can share it.
    """
    folder = _choose_folder()
    wanted = on_all(lambda: jax.config.values[_ENABLED])
    needs_check = len(wanted) > 1 and any(wanted)
    if needs_check:
        jax.config.update(_ENABLED, False)
    yield
    if needs_check:
        jax.config.update(_ENABLED, all(wanted) and _serves_all(folder))


def _choose_folder() -> epath.Path:
    """Uses the folder that the user has set, or else one in our cache."""
    chosen = jax.config.values["jax_compilation_cache_dir"]
    folder = as_path(chosen or cache_root() / "compiled")
    # cuDNN's attention would put an address into the key of each program on a mesh.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    if is_in_bucket(folder):
        # XLA would keep its timings of GPU kernels there too, and cannot reach a bucket.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if chosen is None:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # By default it keeps only what took a second, and a few shorter waits add up.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    return folder


def _serves_all(folder: epath.Path) -> bool:
    """Whether every process would find the programs that the leader writes.

    If some compile what others load, the run may hang.
    """
    if len(set(on_all(_devices_in_keys))) > 1:  # as on CPUs
        return False
    if not (is_shared := _all_see(folder)):
        log.warning(
            "Not all processes see %s, so every start compiles anew. Set "
            "JAX_COMPILATION_CACHE_DIR to a folder on a shared disk or in a bucket.",
            folder,
        )
    return is_shared


def _devices_in_keys() -> str:
    """What the devices add to the key of a program. JAX has no public way to tell."""
    try:
        devices = np.array(jax.devices())
    except RuntimeError as error:
        raise RunError(
            f"{socket.gethostname()} cannot open its devices: {error} Check that no other job "
            "holds them, and that their driver suits this JAX."
        ) from None
    digest = hashlib.sha256()
    cache_key._hash_accelerator_config(digest, devices)
    return digest.hexdigest()


def _all_see(folder: epath.Path) -> bool:
    """Whether every process sees a file that the leader writes into `folder`."""
    probe = folder / on_leader(lambda: f".{uuid.uuid4().hex}")

    def write() -> None:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            probe.write_bytes(b"")

    on_leader(write)
    is_shared = on_all(probe.exists, all)
    if is_leader():
        with contextlib.suppress(OSError):
            probe.unlink()
    return is_shared
