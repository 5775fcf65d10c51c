"""`metrics.jsonl` and TensorBoard events."""

import json
import math
import os
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from etils import epath
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from gshard_moe.runs import files

_NAME = "metrics.jsonl"
_UPLOAD_SECONDS = 60


def read_metrics(folder: epath.Path) -> list[dict[str, Any]]:
    path = folder / _NAME
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    return [json.loads(line) for line in lines[:-1] if line]  # a crash may cut the last one


class MetricsLog:
    """One line for each logged step. Opening it forgets whatever came after `step`.

    For a bucket the files grow in a local folder, and are uploaded whole now and then.
    """

    def __init__(self, folder: epath.Path, step: int) -> None:
        self._folder = folder
        self._staging = tempfile.TemporaryDirectory() if files.is_remote(folder) else None
        self._local = epath.Path(self._staging.name) if self._staging else folder
        self._flushed = time.monotonic()
        self._last: dict[str, Any] = {}
        kept = [line for line in read_metrics(folder) if line["step"] <= step]
        files.write_file(self._local / _NAME, b"".join(map(_encode, kept)))
        # Not SummaryWriter: once its thread dies of a full disk, closing it hangs.
        (self._local / "tensorboard").mkdir(exist_ok=True)
        name = f"tensorboard/events.out.tfevents.{int(time.time())}.{step}"
        self._events = RecordWriter(os.fspath(self._local / name))
        self._event(file_version="brain.Event:2")
        self._event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """More values for the same step join its line."""
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        path, last = self._local / _NAME, self._last
        self._last = {"step": step, **{name: finite.get(name) for name in values}}
        if last.get("step") == step:
            self._last = last | self._last
            files.write_file(
                path, path.read_bytes().removesuffix(_encode(last)) + _encode(self._last)
            )
        else:
            with open(path, "ab") as file:
                file.write(_encode(self._last))
        for name, value in finite.items():
            self._event(step=step, summary=scalar(name, value))
        self._events.flush()
        if time.monotonic() - self._flushed > _UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Makes the lines so far outlive this machine."""
        self._flushed = time.monotonic()
        if self._staging:
            files.copy_tree(self._local, self._folder)
        else:
            with open(self._local / _NAME, "rb") as file:
                os.fsync(file.fileno())

    def close(self) -> None:
        self._events.close()
        self.flush()
        if self._staging:
            self._staging.cleanup()

    def _event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())


def _encode(line: Mapping[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"
