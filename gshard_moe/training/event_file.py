"""TensorBoard's event files. Its writers import PyTorch or TensorFlow, which takes seconds."""

import struct
import time

import google_crc32c
import numpy as np
from etils import epath

_STARTED = 1  # a session's status


class EventFile:
    """Records of `Event` messages, whose fields are numbered as in TensorBoard's event.proto."""

    def __init__(self, path: epath.Path, first_step: int) -> None:
        """TensorBoard forgets what earlier files hold from `first_step` on."""
        self._file = open(path, "wb")  # noqa: SIM115
        self._write(0, _bytes(3, b"brain.Event:2"))
        self._write(first_step, _bytes(7, _integer(1, _STARTED)))

    def add_scalar(self, step: int, name: str, value: float) -> None:
        simple_value = bytes([2 << 3 | 5]) + np.float32(value).tobytes()
        self._write(step, _bytes(5, _bytes(1, _bytes(1, name.encode()) + simple_value)))

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _write(self, step: int, content: bytes) -> None:
        wall_time = struct.pack("<Bd", 1 << 3 | 1, time.time())
        event = wall_time + _integer(2, step) + content
        for part in struct.pack("<Q", len(event)), event:
            self._file.write(part + _checksum(part))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _integer(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _bytes(field: int, value: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + _varint(value // 128)
