"""Checksums of sharded arrays, the same on every mesh. Orbax may not see a flipped bit."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from gshard_moe.cluster.processes import on_all
from gshard_moe.errors import Damaged

_CHUNK = 2**18  # values that are looked up at once, which bounds the memory


class Part(NamedTuple):
    """A shard of an array, which exactly one process checks."""

    name: str
    place: tuple[slice, ...]
    checksum: int


def checksum(values: np.ndarray) -> int:
    """The sum of the 32-bit words, so that the checksums of parts add up to that of the whole.

    A mesh may cut between any two narrower values, so each of those stands for a word of its own.
    """
    flat = values.ravel()
    if flat.itemsize >= 4:
        return int(flat.view(np.uint32).sum(dtype=np.uint32))
    bits = flat.view(f"u{flat.itemsize}")
    chunks = (bits[start : start + _CHUNK] for start in range(0, len(bits), _CHUNK))
    return sum(checksum(_words().take(chunk)) for chunk in chunks) % 2**32


def checksums(arrays: Mapping[str, jax.Array]) -> tuple[dict[str, int], list[Part]]:
    """The checksums of each array and of this process's parts. All values must be finite."""
    parts = []

    def of_own_parts() -> dict[str, int]:
        sums = dict.fromkeys(arrays, 0)
        for name, array in arrays.items():
            for shard in array.addressable_shards:
                if shard.replica_id == 0:
                    values = np.asarray(shard.data)
                    if not np.isfinite(values).all():
                        raise Damaged(f"{name} is not finite, so it is not a usable checkpoint.")
                    parts.append(Part(name, shard.index, checksum(values)))
                    sums[name] += parts[-1].checksum
        return sums

    totals = on_all(of_own_parts, lambda sums: {k: sum(s[k] for s in sums) % 2**32 for k in arrays})
    return totals, parts


@functools.cache
def _words() -> np.ndarray:
    """Another for each 16-bit value. Stored checksums depend on them, so they must never change.

    They are scattered by MurmurHash3's finaliser. In a plain sum of bytes, errors often cancel.
    """
    word = np.arange(2**16, dtype=np.uint32)
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)
