"""Checksums of sharded arrays, the same on every mesh. Orbax may not see a flipped bit."""

from collections.abc import Mapping

import jax
import numpy as np

from gshard_moe.cluster.processes import on_all
from gshard_moe.errors import Damaged


def checksums(arrays: Mapping[str, jax.Array]) -> dict[str, int]:
    """The sum of each array's 32-bit words. Refuses values that are not finite."""

    def of_own_parts() -> dict[str, int]:
        sums = dict.fromkeys(arrays, 0)
        for name, array in arrays.items():
            for shard in array.addressable_shards:
                if shard.replica_id == 0:
                    part = np.asarray(shard.data).ravel()
                    if not np.isfinite(part).all():
                        raise Damaged(f"{name} is not finite, so it is not a usable checkpoint.")
                    sums[name] += int(part.view(np.uint32).sum(dtype=np.uint32))
        return sums

    return on_all(of_own_parts, lambda parts: {k: sum(p[k] for p in parts) % 2**32 for k in arrays})
