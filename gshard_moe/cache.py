"""A disk cache shared between runs. An entry is a folder, named by a digest of what made it."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gshard_moe.errors import UserError


def cache_root() -> Path:
    if chosen := os.environ.get("GSHARD_MOE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gshard_moe"


def entry_path(kind: str, key: Any) -> Path:
    return cache_root() / kind / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


def cached(kind: str, key: Any, build: Callable[[Path], object]) -> Path:
    """The entry for `key`, filled by `build` if it is new. It appears whole or not at all."""
    entry, drafts = entry_path(kind, key), cache_root() / "partial"
    if entry.is_dir():
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        drafts.mkdir(exist_ok=True)
        _sweep(drafts)
        scratch = tempfile.TemporaryDirectory(dir=drafts)
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache {cache_root()}: {error.strerror}. "
            "Set GSHARD_MOE_CACHE to another folder."
        ) from None
    with scratch:
        draft = Path(scratch.name, "entry")
        draft.mkdir()
        build(draft)
        try:
            draft.rename(entry)
        except OSError:
            if not entry.is_dir():  # otherwise another process built the same entry first
                raise
    return entry


def _sweep(drafts: Path) -> None:
    """Removes what killed processes left, once nothing in it has changed for a day."""
    for draft in drafts.iterdir():
        with contextlib.suppress(OSError):
            changed = max(path.stat().st_mtime for path in (draft, *draft.rglob("*")))
            if time.time() - changed > 86_400:
                shutil.rmtree(draft)


def cached_json(kind: str, key: Any, compute: Callable[[], Any]) -> Any:
    entry = cached(kind, key, lambda new: (new / "value.json").write_text(json.dumps(compute())))
    return json.loads((entry / "value.json").read_text())
