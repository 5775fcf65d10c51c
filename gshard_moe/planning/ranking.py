"""Trying every layout on every mesh that suits it."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from jax.sharding import AbstractMesh

from gshard_moe.config import Config, ShardingConfig
from gshard_moe.config.layouts import LAYOUTS
from gshard_moe.models import VocabSizes
from gshard_moe.planning import estimate
from gshard_moe.planning.topology import Topology
from gshard_moe.sharding.mesh import mesh_sizes
from gshard_moe.sharding.placement import divisors
from gshard_moe.training import footprint
from gshard_moe.training.step import TrainStep


def abstract_program(config: Config, sizes: dict[str, int]) -> TrainStep:
    if config.model.dtype == "auto":  # as on every accelerator, whatever this machine has
        config = config.updated(model=config.model.updated(dtype="bfloat16"))
    mesh: Any = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    return TrainStep(config, largest_vocabulary(config), mesh)


def largest_vocabulary(config: Config) -> VocabSizes:
    """The upper bound, for which no corpus is read."""
    vocab = config.data.vocab
    return VocabSizes(vocab.size, None if vocab.shared else vocab.target_size or vocab.size)


def ranking(config: Config, topology: Topology) -> list[dict[str, Any]]:
    """Those that fit, the fastest first; then the others, the smallest first."""
    found: dict[Any, dict[str, Any]] = {}
    # The user's own rules go with the layout that they were written for.
    layouts = dict.fromkeys([config.sharding, *(ShardingConfig(layout=name) for name in LAYOUTS)])
    for layout, sizes in ((x, s) for x in layouts for s in _meshes(config, x, topology.devices)):
        program = abstract_program(config.updated(sharding=layout), sizes)
        size = sum(footprint.memory(program, topology.device).values())
        seconds = sum(estimate.step_seconds(program, topology).values())
        entry = {
            "layout": layout.layout,
            "mesh": sizes,
            "bytes_per_device": size,
            "seconds": seconds,
        }
        # On some meshes two layouts are the same.
        found.setdefault(
            (*sizes.items(), size, seconds), entry | {"fits": size <= topology.device_memory}
        )
    return sorted(
        found.values(),
        key=lambda e: (not e["fits"], e["seconds"] * e["fits"], e["bytes_per_device"]),
    )


def _meshes(config: Config, layout: ShardingConfig, devices: int) -> Iterator[dict[str, int]]:
    """Those that have the layout's own axes, in sizes that divide the model's."""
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
