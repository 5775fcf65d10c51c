"""The smallest slice of each chip that a config fits, by its estimated memory."""

import math
from collections.abc import Iterator

from gshard_moe.config import Config
from gshard_moe.hardware.chips import CHIPS
from gshard_moe.planning.ranking import abstract_program
from gshard_moe.planning.topology import Topology
from gshard_moe.sharding.mesh import mesh_sizes
from gshard_moe.sharding.placement import default_spread
from gshard_moe.training import footprint

# Chips in the largest slice that is tried: for a TPU, the largest power of two that one can rent.
_MOST_CHIPS = {"v3": 1024, "v4": 4096, "v5e": 256, "v5p": 4096, "v6e": 256}
_MOST_GPUS = 4096


def smallest_slices(config: Config) -> dict[str, str | None]:
    """By chip, on the mesh that training would choose. None if even the largest is too small."""
    return {name: next(map(str, _fitting(config, name)), None) for name in CHIPS}


def _fitting(config: Config, name: str) -> Iterator[Topology]:
    spread = default_spread(config.model, config.sharding)
    for topology in _slices(name):
        sizes = mesh_sizes(None, topology.devices, config.model.num_experts, spread)
        memory = footprint.memory(abstract_program(config, sizes), topology.device)
        if sum(memory.values()) <= topology.device_memory:
            yield topology


def _slices(name: str) -> Iterator[Topology]:
    """From one host's TPUs, or one GPU, doubling the shortest side each time."""
    shape = [2, 2, 1][: CHIPS[name].dimensions] or [1]
    while math.prod(shape) <= _MOST_CHIPS.get(name, _MOST_GPUS):
        yield Topology(name, tuple(shape))
        shape = sorted([2 * min(shape), *sorted(shape)[1:]])
