"""Writing `metrics.jsonl` and TensorBoard's events, and passing the metrics on to trackers."""

import logging
import math
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from gshard_moe.runs.record import DISCARDED, EVENTS, METRICS, is_metrics_line
from gshard_moe.storage import json_lines, paths, writes
from gshard_moe.storage.json_lines import encode
from gshard_moe.training.event_file import EventFile
from gshard_moe.training.trackers import Log

log = logging.getLogger(__name__)

_UPLOAD_SECONDS = 60


class MetricsLog:
    """One line for each logged step. Opening it sets aside whatever came after `step`.

    For a bucket the files grow in a local folder, and are uploaded whole now and then.
    """

    def __init__(
        self, folder: epath.Path, step: int, is_extended: bool = False, trackers: Sequence[Log] = ()
    ) -> None:
        """A run that `is_extended` has gone back to before its decay, and lost nothing."""
        self._folder, self._trackers = folder, trackers
        self._staging = tempfile.TemporaryDirectory() if paths.is_remote(folder) else None
        self._local = paths.as_path(self._staging.name) if self._staging else folder
        self._flushed = time.monotonic()
        self._last: dict[str, Any] = {}
        kept = _kept_lines(folder, step, logging.INFO if is_extended else logging.WARNING)
        writes.write_file(self._local / METRICS, b"".join(map(encode, kept)))
        (self._local / EVENTS).mkdir(exist_ok=True)
        name = f"{EVENTS}/events.out.tfevents.{int(time.time())}.{step}"
        self._events = EventFile(self._local / name, step + 1)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """More values for the same step join its line."""
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        path, last = self._local / METRICS, self._last
        self._last = {"step": step, **{name: finite.get(name) for name in values}}
        if last.get("step") == step:
            self._last = last | self._last
            writes.write_file(
                path, path.read_bytes().removesuffix(encode(last)) + encode(self._last)
            )
        else:
            with open(path, "ab") as file:
                file.write(encode(self._last))
        for name, value in finite.items():
            self._events.add_scalar(step, name, value)
        self._events.flush()
        for track in self._trackers:
            track(step, finite)
        if time.monotonic() - self._flushed > _UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Makes the lines so far outlive this machine."""
        self._flushed = time.monotonic()
        if self._staging:
            writes.copy_tree(self._local, self._folder)
        else:
            with open(self._local / METRICS, "rb") as file:
                os.fsync(file.fileno())

    def close(self) -> None:
        self._events.close()
        self.flush()
        if self._staging:
            self._staging.cleanup()


def _kept_lines(folder: epath.Path, step: int, level: int) -> list[dict[str, Any]]:
    """The sound lines up to `step`. The others are copied to a file of their own."""
    lines = json_lines.parse(folder / METRICS, is_metrics_line)
    sound = json_lines.sound_lines(folder / METRICS, lines)
    others = [text for text, line in lines if text.strip() and (not line or line["step"] > step)]
    if others:
        json_lines.append(folder / DISCARDED, others)
    if (last := max((line["step"] for line in sound), default=0)) > step:
        log.log(
            level,
            "The run had reached step %d, and goes on from step %d. The later metrics are kept "
            "in %s.",
            *(last, step, folder / DISCARDED),
        )
    return [line for line in sound if line["step"] <= step]
