"""Writing files so that a reader, or a crash, never meets half of one."""

import json
import os
from typing import Any

from etils import epath


def is_remote(path: epath.Path) -> bool:
    return "://" in os.fspath(path)


def write_file(path: epath.Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(path):  # an object store publishes an object only when it is whole
        path.write_bytes(content)
        return
    draft = path.with_name(f".{path.name}.partial")
    with open(draft, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)


def write_json(path: epath.Path, value: Any) -> None:
    write_file(path, json.dumps(value, indent=2).encode() + b"\n")
