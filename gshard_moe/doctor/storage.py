"""Whether every process can write the workdir, and has the disk that it needs."""

import contextlib
import os
import shutil
import time
import uuid
from typing import Any

from etils import epath

from gshard_moe.cluster.processes import on_all, on_leader, own_index
from gshard_moe.config import Config
from gshard_moe.data.corpus.disk import cache_bytes
from gshard_moe.errors import Doubt, UserError
from gshard_moe.hardware.memory import format_bytes
from gshard_moe.runs import arrays
from gshard_moe.runs.record import require_place_for_run
from gshard_moe.storage.cache import cache_root
from gshard_moe.storage.paths import is_remote
from gshard_moe.storage.writes import reporting_write_errors

_SHOWING_SECONDS = 10  # a network disk may show a new file late


def check_workdir(workdir: epath.Path) -> str:
    """Checkpoints go through another client than the other files, so both are tried."""
    require_place_for_run(workdir)
    new = _new_folders(workdir)
    probe = workdir / on_leader(lambda: f".doctor-{uuid.uuid4().hex}")
    try:
        count = on_all(lambda: _write(probe / str(own_index()), workdir), len)
        on_all(lambda: _require_all(probe, count))
    finally:
        with contextlib.suppress(Exception):  # what could not be written cannot be removed
            probe.rmtree()
        on_all()
        for folder in new:
            with contextlib.suppress(OSError):
                folder.rmdir()
    return "every process can write it"


def _new_folders(path: epath.Path) -> list[epath.Path]:
    folders = () if is_remote(path) else (path, *path.parents)
    return [folder for folder in folders if not folder.exists()]


def _write(folder: epath.Path, workdir: epath.Path) -> None:
    try:
        with reporting_write_errors(workdir):
            folder.mkdir(parents=True)
            (folder / "file").write_bytes(b"")
            arrays.new_array(folder, "array", (1,), "float32", 0).write(1).result()
    except OSError as error:
        raise UserError(f"Cannot write to {workdir}: {error}. Choose another --workdir.") from None


def _require_all(probe: epath.Path, count: int) -> None:
    limit = time.monotonic() + _SHOWING_SECONDS
    while len(list(probe.iterdir())) < count:
        if time.monotonic() > limit:
            raise UserError(f"Not all processes see {probe.parent}. Use a shared disk or a bucket.")
        time.sleep(1)


def check_disk(config: Config, workdir: epath.Path, workdir_bytes: int) -> str:
    """Checkpoints and the cache may share a disk."""
    corpus = cache_bytes(config.data)
    needs = {cache_root(): corpus or 0} | ({} if is_remote(workdir) else {workdir: workdir_bytes})
    disks: dict[int, list[Any]] = {}
    for path, size in needs.items():
        existing = next(own for own in (path, *path.absolute().parents) if own.exists())
        disks.setdefault(os.stat(existing).st_dev, [existing, 0])[1] += size
    found = []
    for path, needed in disks.values():
        free = shutil.disk_usage(path).free
        found.append(f"about {format_bytes(needed)} of the {format_bytes(free)} free at {path}")
        if needed > free:
            raise Doubt(
                f"A new run needs {found[-1]}. Free some space, lower train.keep_checkpoints, "
                "or `prepare` the corpus into a bucket."
            )
    return ", and ".join(found) + ("; the corpus's size is not known" if corpus is None else "")
