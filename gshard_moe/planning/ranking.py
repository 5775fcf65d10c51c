"""Searching by estimates: the best layout and mesh, and the smallest slice that a config fits."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from jax.sharding import AbstractMesh

from gshard_moe.config import Config, ShardingConfig
from gshard_moe.config.layouts import LAYOUTS
from gshard_moe.hardware.chips import CHIPS
from gshard_moe.models import VocabSizes
from gshard_moe.planning import estimate
from gshard_moe.planning.topology import Topology
from gshard_moe.sharding.mesh import mesh_sizes
from gshard_moe.sharding.placement import divisors
from gshard_moe.training import footprint
from gshard_moe.training.step import TrainStep

# Chips in the largest slice that is tried: for a TPU, the largest power of two that one can rent.
_MOST_CHIPS = {"v3": 1024, "v4": 4096, "v5e": 256, "v5p": 4096, "v6e": 256, "v7": 8192}
_MOST_GPUS = 4096


def abstract_program(config: Config, sizes: dict[str, int]) -> TrainStep:
    """The training step on a mesh of these sizes, without any devices."""
    if config.model.dtype == "auto":  # as on every accelerator, whatever this machine has
        config = config.updated(model=config.model.updated(dtype="bfloat16"))
    mesh: Any = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    return TrainStep(config, largest_vocabulary(config), mesh)


def largest_vocabulary(config: Config) -> VocabSizes:
    """The largest vocabulary that the config allows, so that no corpus has to be read."""
    vocab = config.data.vocab
    return VocabSizes(vocab.size, None if vocab.shared else vocab.target_size or vocab.size)


def estimated_step(config: Config, topology: Topology, sizes: dict[str, int]) -> tuple[int, float]:
    """The bytes on each device, and the seconds at the peak rate."""
    program = abstract_program(config, sizes)
    size = sum(footprint.memory(program, topology.device).values())
    return size, sum(estimate.step_seconds(program, topology).values())


def ranking(config: Config, topology: Topology) -> list[dict[str, Any]]:
    """Every legal layout and mesh: those that fit, fastest first, then the rest by size."""
    found: dict[Any, dict[str, Any]] = {}
    # The user's own rules go with the layout that they were written for.
    layouts = dict.fromkeys([config.sharding, *(ShardingConfig(layout=name) for name in LAYOUTS)])
    options = [(own, sizes) for own in layouts for sizes in _meshes(config, own, topology.devices)]
    for layout, sizes in options:
        size, seconds = estimated_step(config.updated(sharding=layout), topology, sizes)
        entry = {
            "layout": layout.layout,
            "mesh": sizes,
            "bytes_per_device": size,
            "seconds": seconds,
            "fits": size <= topology.device_memory,
        }
        # On some meshes two layouts are the same.
        found.setdefault((*sizes.items(), size, seconds), entry)
    return sorted(
        found.values(),
        key=lambda e: (not e["fits"], e["seconds"] * e["fits"], e["bytes_per_device"]),
    )


def _meshes(config: Config, layout: ShardingConfig, devices: int) -> Iterator[dict[str, int]]:
    """The meshes that have the axes that `layout` needs, in sizes that divide the model's."""
    limits, needed = divisors(config.model), layout.own_axes - {"expert"}
    options = {
        axis: [n for n in range(1 + (axis in needed), devices + 1) if limit % n == 0 == devices % n]
        for axis, limit in limits.items()
        if axis in layout.mesh_axes
    }
    for counts in itertools.product(*options.values()):
        data, rest = divmod(devices, math.prod(counts))
        if not rest:
            yield mesh_sizes(dict(zip(options, counts, strict=True), data=data), devices)


def smallest_slices(config: Config) -> dict[str, str | None]:
    """For each chip, the smallest slice that fits on the default mesh, or None."""
    return {name: next(map(str, _fitting(config, name)), None) for name in CHIPS}


def _fitting(config: Config, name: str) -> Iterator[Topology]:
    for topology in _slices(name):
        program = abstract_program(config, topology.mesh(config))
        memory = footprint.memory(program, topology.device)
        if sum(memory.values()) <= topology.device_memory:
            yield topology


def _slices(name: str) -> Iterator[Topology]:
    """Ever larger slices from one TPU host or one GPU, doubling the shortest side each time."""
    shape = [2, 2, 1][: CHIPS[name].dimensions] or [1]
    while math.prod(shape) <= _MOST_CHIPS.get(name, _MOST_GPUS):
        yield Topology(name, tuple(shape))
        shape = sorted([2 * min(shape), *sorted(shape)[1:]])
