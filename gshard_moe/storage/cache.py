"""A disk cache shared between runs. An entry is a folder, named by a digest of what made it."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from gshard_moe.errors import UserError
from gshard_moe.storage.writes import replacing

log = logging.getLogger(__name__)

_SEAL = ".seal.json"
_SPOTS, _SPOT_BYTES = 8, 4096


def cache_root() -> Path:
    if chosen := os.environ.get("GSHARD_MOE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gshard_moe"


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def entry_path(kind: str, key: Any) -> Path:
    return cache_root() / kind / json_digest(key)[:32]


def is_cached(kind: str, key: Any) -> bool:
    """Whether the entry for `key` is there and sound. A damaged one is removed."""
    entry = entry_path(kind, key)
    if not entry.is_dir():
        return False
    if _matches_seal(entry):
        return True
    log.warning("The cache entry %s is damaged, and is made again.", entry)
    _discard(entry)
    return False


def _discard(entry: Path) -> None:
    """Moves it away first, so that no other process meets half of it."""
    with _scratch() as scratch, contextlib.suppress(FileNotFoundError):
        entry.rename(Path(scratch, "entry"))


def cached(kind: str, key: Any, build: Callable[[Path], object]) -> Path:
    """The entry for `key`, filled by `build` if need be. It appears whole or not at all."""
    entry = entry_path(kind, key)
    if is_cached(kind, key):
        return entry
    with _scratch() as scratch:
        draft = Path(scratch, "entry")
        draft.mkdir()
        build(draft)
        _write_seal(draft)
        entry.parent.mkdir(exist_ok=True)
        try:
            draft.rename(entry)
        except OSError:
            if not entry.is_dir():  # otherwise another process built the same entry first
                raise
    return entry


def cached_json(kind: str, key: Any, compute: Callable[[], Any]) -> Any:
    entry = cached(kind, key, lambda new: (new / "value.json").write_text(json.dumps(compute())))
    return json.loads((entry / "value.json").read_text())


def _scratch() -> tempfile.TemporaryDirectory[str]:
    drafts = cache_root() / "partial"
    try:
        drafts.mkdir(parents=True, exist_ok=True)
        _sweep(drafts)
        return tempfile.TemporaryDirectory(dir=drafts)
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache {cache_root()}: {error.strerror}. "
            "Set GSHARD_MOE_CACHE to another folder."
        ) from None


def _sweep(drafts: Path) -> None:
    """Removes what killed processes left, once nothing in it has changed for a day."""
    for draft in drafts.iterdir():
        with contextlib.suppress(OSError):
            changed = max(path.stat().st_mtime for path in (draft, *draft.rglob("*")))
            if time.time() - changed > 86_400:
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def _write_seal(entry: Path) -> None:
    paths = [path for path in entry.rglob("*") if path.is_file()]
    seal = {str(path.relative_to(entry)): [_glance(path), _digest(path)] for path in paths}
    (entry / _SEAL).write_text(json.dumps(seal))


def _matches_seal(entry: Path) -> bool:
    """A file is read through only if a glance shows a change, which a copy's date does too."""
    try:
        seal = json.loads((entry / _SEAL).read_bytes())
        changed = [name for name, (glance, _) in seal.items() if _glance(entry / name) != glance]
        if any(_digest(entry / name) != seal[name][1] for name in changed):
            return False
    except (FileNotFoundError, ValueError):
        return False
    if changed:
        seal |= {name: [_glance(entry / name), seal[name][1]] for name in changed}
        with contextlib.suppress(OSError), replacing(entry / _SEAL) as file:  # it may be read-only
            file.write(json.dumps(seal).encode())
    return True


def _glance(path: Path) -> list[int]:
    """The size, the time of change, and a digest of a few evenly spread blocks."""
    with path.open("rb", buffering=0) as file:
        stat = os.fstat(file.fileno())
        last = max(stat.st_size - _SPOT_BYTES, 0)
        starts = sorted({last * i // (_SPOTS - 1) for i in range(_SPOTS)})
        spots = b"".join(os.pread(file.fileno(), _SPOT_BYTES, start) for start in starts)
    return [stat.st_size, stat.st_mtime_ns, xxhash.xxh3_64_intdigest(spots)]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
