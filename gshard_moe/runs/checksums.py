"""Checksums of sharded arrays, the same on every mesh. Orbax may not see a flipped bit."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from gshard_moe.cluster.processes import on_all
from gshard_moe.errors import Damaged


class Part(NamedTuple):
    """Of an array. Exactly one process answers for it."""

    name: str
    place: tuple[slice, ...]
    checksum: int


def checksum(values: np.ndarray) -> int:
    """The sum of the 32-bit words."""
    return int(values.ravel().view(np.uint32).sum(dtype=np.uint32))


def checksums(arrays: Mapping[str, jax.Array]) -> tuple[dict[str, int], list[Part]]:
    """Of each whole array, and of this process's parts. Refuses values that are not finite."""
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
