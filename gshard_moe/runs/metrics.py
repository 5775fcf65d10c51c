"""`metrics.jsonl` and TensorBoard events."""

import json
import math
from collections.abc import Mapping
from typing import Any

from etils import epath
from tensorboardX import SummaryWriter

from gshard_moe.runs.files import write_file

_NAME = "metrics.jsonl"


def read_metrics(folder: epath.Path) -> list[dict[str, Any]]:
    path = folder / _NAME
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    return [json.loads(line) for line in lines[:-1] if line]  # a crash may cut the last one


class MetricsLog:
    """One line for each logged step. Opening it forgets whatever came after `step`."""

    def __init__(self, folder: epath.Path, step: int) -> None:
        self._path = folder / _NAME
        kept = [line for line in read_metrics(folder) if line["step"] <= step]
        write_file(self._path, b"".join(map(_encode, kept)))
        self._events = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        with self._path.open("ab") as file:
            file.write(_encode({"step": step, **{name: finite.get(name) for name in values}}))
        for name, value in finite.items():
            self._events.add_scalar(name, value, step)

    def close(self) -> None:
        self._events.close()


def _encode(line: Mapping[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"
