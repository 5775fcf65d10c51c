"""The format of a shard: a NumPy `.npy` file with a record of equal size for each row.

So one request reads any row, with no index, and the row's own checksum vouches for it.
In names, R counts rows, S the sides that are stored, L positions and H the bits beyond 16.
"""

import functools
import io
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import xxhash

from gshard_moe.data.tokenizers.vocabulary import Vocabulary

_LOW_BITS = 16


class RowFormat(NamedTuple):
    length: int
    sides: int  # a language model has no source
    bits: int  # of an id. One with all bits set stands for -1.
    header_bytes: int

    @classmethod
    def of(cls, length: int, translates: bool, vocabulary: Vocabulary) -> Self:
        bits = max(_LOW_BITS, *(size.bit_length() for size in vocabulary.sizes if size))
        draft = cls(length, 1 + translates, bits, 0)
        return draft._replace(header_bytes=len(draft.encode(np.zeros((0, 2, length), int), "")))

    @property
    def record(self) -> np.dtype:
        return _record(self.length, self.sides, self.bits)

    def offset(self, row: int) -> int:
        return self.header_bytes + row * self.record.itemsize

    def encode(self, rows_R2L: np.ndarray, name: str) -> bytes:
        id_RSL = rows_R2L[:, -self.sides :]
        record_R = np.zeros(len(id_RSL), self.record)
        record_R["low"] = id_RSL.astype(np.uint16)
        bit_RHSL = id_RSL[:, None] >> self._high_bits() & 1
        record_R["high"] = np.packbits(bit_RHSL, axis=-1)
        record_R["checksum"] = [_checksum(x.tobytes(), name, i) for i, x in enumerate(record_R)]
        np.save(file := io.BytesIO(), record_R)
        return file.getvalue()

    def is_sound(self, record: bytes, name: str, row: int) -> bool:
        is_whole = len(record) == self.record.itemsize
        return is_whole and int.from_bytes(record[:4], "little") == _checksum(record, name, row)

    def decode(self, records: Sequence[bytes]) -> np.ndarray:
        """[R,2,L]"""
        record_R = np.frombuffer(b"".join(records), self.record)
        bit_RHSL = np.unpackbits(record_R["high"], axis=-1, count=self.length).astype(np.int32)
        id_RSL = record_R["low"] + (bit_RHSL << self._high_bits()).sum(1, np.int32)
        id_RSL[id_RSL == 2**self.bits - 1] = -1
        return np.pad(id_RSL, [(0, 0), (2 - self.sides, 0), (0, 0)])

    def _high_bits(self) -> np.ndarray:
        return np.arange(_LOW_BITS, self.bits, dtype=np.int32)[:, None, None]


def shard_name(key: str, number: int) -> str:
    return f"rows/{key}-{number:05}.npy"


@functools.cache
def _record(length: int, sides: int, bits: int) -> np.dtype:
    """`low` has 16 bits of each id, and `high` a bitmap for each further bit."""
    low, high = (sides, length), (bits - _LOW_BITS, sides, -(-length // 8))
    return np.dtype([("checksum", "<u4"), ("low", "<u2", low), ("high", "u1", high)])


def _checksum(record: bytes, name: str, row: int) -> int:
    """It covers the row's place too, so one shard cannot pass for another."""
    return xxhash.xxh32_intdigest(name.encode() + record[4:], row)
