"""Whether every process can write the workdir and read the corpus."""

import concurrent.futures
import contextlib
import threading
import time
import uuid

from etils import epath

from gshard_moe.cluster.processes import is_leader, on_all, on_leader, own_index
from gshard_moe.config import Config
from gshard_moe.errors import Doubt, UserError
from gshard_moe.runs import arrays
from gshard_moe.storage.paths import is_remote
from gshard_moe.storage.writes import reporting_write_errors
from gshard_moe.training.inputs import Texts, find_texts

_SHOWING_SECONDS = 10  # a network disk may show a new file late
_READING_SECONDS = 30


def check_workdir(workdir: epath.Path) -> str:
    """Checkpoints go through another client than the other files, so both are tried."""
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
            arrays.new_array(folder, "array", (1,), 0).write(1).result()
    except OSError as error:
        raise UserError(f"Cannot write to {workdir}: {error}. Choose another --workdir.") from None


def _require_all(probe: epath.Path, count: int) -> None:
    limit = time.monotonic() + _SHOWING_SECONDS
    while len(list(probe.iterdir())) < count:
        if time.monotonic() > limit:
            raise UserError(f"Not all processes see {probe.parent}. Use a shared disk or a bucket.")
        time.sleep(1)


def check_corpus(config: Config) -> str:
    """The leader goes first, to fill the cache. A large corpus is read for only so long."""
    found = on_leader(lambda: _read(config))
    if found and not is_leader():
        found = _read(config)
    if not found:
        raise Doubt(
            f"No fault showed in {_READING_SECONDS} s, but not all of it was read. "
            "`gshard-moe check` reads it to the end."
        )
    return found


def _read(config: Config) -> str | None:
    """Describes the corpus, or gives None if that takes too long. Finished files stay cached."""
    texts: concurrent.futures.Future[Texts] = concurrent.futures.Future()

    def read() -> None:
        try:
            texts.set_result(find_texts(config))
        except Exception as error:
            texts.set_exception(error)

    threading.Thread(target=read, daemon=True).start()  # an executor's would delay the exit
    if not concurrent.futures.wait([texts], _READING_SECONDS).done:
        return None
    sizes = texts.result().corpus.sizes
    return f"{sum(sizes.values()):,} training lines in {len(sizes)} direction(s)"
