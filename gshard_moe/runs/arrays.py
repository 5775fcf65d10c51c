"""A checkpoint's arrays, through Orbax.

Orbax has no way to read or write a part of an array, so that goes through its TensorStore.
"""

import os
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath
from orbax.checkpoint._src.serialization import tensorstore_utils

from gshard_moe import migration
from gshard_moe.storage.paths import as_path

INFO = "info"

_CHUNK_ROWS = 8192

# By default TensorStore takes the system's locks, which some cluster file systems lack.
_LOCK_FILES = {"file_io_locking": {"mode": "lockfile"}}
# Orbax has no option for that, but builds its contexts from these. A later one may rename them.
for _name in "_BASE_TS_CONTEXT", "_DEFAULT_OCDBT_TS_CONTEXT":
    getattr(tensorstore_utils, _name, {}).update(_LOCK_FILES)


class Writer:
    """Writes a checkpoint in the background."""

    def __init__(self) -> None:
        self._checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    def start(self, folder: epath.Path, info: Any, items: Mapping[str, Mapping[str, Any]]) -> None:
        """Returns once the arrays are copied to the host."""
        args = {item: ocp.args.StandardSave(arrays) for item, arrays in items.items()}
        whole = ocp.args.Composite(info=ocp.args.JsonSave(info), **args)
        self._checkpointer.save(_for_orbax(folder), whole)

    def wait(self) -> None:
        self._checkpointer.wait_until_finished()


def read_info(folder: epath.Path) -> Any:
    return ocp.JsonCheckpointHandler().restore(folder / INFO)


def read_arrays(folder: epath.Path, shapes: Mapping[str, Any]) -> dict[str, jax.Array]:
    """The arrays with these names, shapes, types and shardings. A process reads only its parts."""
    args = {name: ocp.ArrayRestoreArgs(sharding=x.sharding) for name, x in shapes.items()}
    found = _restore(folder, args)
    for name, wanted in shapes.items():
        dtype, shape = found[name].dtype, found[name].shape
        if (dtype, shape) != (wanted.dtype, wanted.shape):
            raise ValueError(f"{name} is {dtype} {shape}, not {wanted.dtype} {wanted.shape}")
    return found


def read_to_host(folder: epath.Path, name: str) -> np.ndarray:
    return _restore(folder, {name: ocp.RestoreArgs(restore_type=np.ndarray)})[name]


def require_index(folder: epath.Path) -> None:
    """Raises unless Orbax can list the arrays."""
    ocp.StandardCheckpointHandler().metadata(_for_orbax(folder))


def read_part(folder: epath.Path, name: str, index: tuple[slice | int, ...]) -> np.ndarray:
    """Reads a part of an array to the host, without taking memory on a device."""
    return tensorstore.open(_spec(folder, name), read=True).result()[index].read().result()


def write_outline(folder: epath.Path, names: Iterable[str]) -> None:
    """A checkpoint with a stand-in for each weight, which `new_array` replaces."""
    writer = Writer()
    writer.start(folder, {}, {"weights": {name: np.zeros(1, np.float32) for name in names}})
    writer.wait()


def write_info(folder: epath.Path, info: Any) -> None:
    """Replaces an outline's info. Only the leader writes."""
    handler = ocp.JsonCheckpointHandler()
    handler.save(folder / INFO, args=ocp.args.JsonSave(info))


def new_array(
    folder: epath.Path, name: str, shape: tuple[int, ...], dtype: str, stacked: int
) -> Any:
    """Replaces the array `name`. Each index of the `stacked` first axes can be written alone.

    The caller syncs the disk, which costs far less once than for each write.
    """
    metadata = {
        "shape": shape,
        "chunks": (1,) * stacked + (min(shape[stacked], _CHUNK_ROWS), *shape[stacked + 1 :]),
        "dtype": "<f4" if dtype == "float32" else dtype,
        "compressor": None,
    }
    context = {"file_io_sync": False, **_LOCK_FILES}
    spec = _spec(folder, name) | {"metadata": metadata, "context": context}
    return tensorstore.open(spec, create=True, delete_existing=True).result()


def _restore(folder: epath.Path, args: Mapping[str, ocp.RestoreArgs]) -> dict[str, Any]:
    wanted = ocp.args.PyTreeRestore(dict.fromkeys(args, 0), args, partial_restore=True)
    with migration.merged_store(folder) as merged:
        return ocp.PyTreeCheckpointHandler().restore(_for_orbax(merged), args=wanted)


def _for_orbax(folder: epath.Path) -> epath.Path:
    """Orbax takes the local /gs/a for a bucket, and refuses our spelling of it, //gs/a."""
    name = os.fspath(folder)
    return as_path(f"/proc/self/root{name[1:]}") if name.startswith("//") else folder


def _spec(folder: epath.Path, name: str) -> dict[str, Any]:
    scheme, _, path = os.fspath(folder).rpartition("://")
    if not scheme:
        scheme, path = "file", os.path.realpath(path)
    base = f"{scheme}://{urllib.parse.quote(path)}/"
    return {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
