"""Logs with a JSON object on each line, of which a broken line costs only itself."""

import functools
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from etils import epath

from gshard_moe.errors import first_few
from gshard_moe.storage.writes import write_file

log = logging.getLogger(__name__)

Line = dict[str, Any]


def encode(line: Mapping[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"


def parse(path: epath.Path, is_sound: Callable[[Line], bool]) -> list[tuple[bytes, Line | None]]:
    """Each line with its object, or with None if it is broken."""

    def parsed(text: bytes) -> Line | None:
        try:
            line = json.loads(text)
        except ValueError:
            return None
        return line if isinstance(line, dict) and is_sound(line) else None

    texts = re.split(b"\r\n?|\n", path.read_bytes()) if path.exists() else []
    return [(text, parsed(text)) for text in texts]


def read(path: epath.Path, is_sound: Callable[[Line], bool]) -> list[Line]:
    return sound_lines(path, parse(path, is_sound))


def sound_lines(path: epath.Path, lines: list[tuple[bytes, Line | None]]) -> list[Line]:
    """Warns of the others, except for a last line that is still being written."""
    broken = [n for n, (text, line) in enumerate(lines[:-1], 1) if text.strip() and not line]
    if broken:
        _warn_once(str(path), first_few(broken), path.stat().mtime)
    return [line for _, line in lines if line]


@functools.cache
def _warn_once(path: str, numbers: str, version: int) -> None:
    log.warning("%s is broken at line %s, which is left out.", path, numbers)


def append(path: epath.Path, texts: Iterable[bytes]) -> None:
    """Appends by replacing the file, which is atomic, and works on a bucket too."""
    old = path.read_bytes() if path.exists() else b""
    lines = [old, *texts] if old else texts
    write_file(path, b"".join(text.removesuffix(b"\n") + b"\n" for text in lines))
