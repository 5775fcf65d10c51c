"""A number and arrangement of chips, written as in `v5e:4x4` or `h100:8`."""

import math
import re
from typing import NamedTuple, Self

from gshard_moe.config import Config
from gshard_moe.errors import UserError, suggest
from gshard_moe.hardware.chips import CHIPS, HOST_GPUS, NETWORK_GBPS, Chip
from gshard_moe.sharding.mesh import MeshSizes, mesh_sizes
from gshard_moe.sharding.placement import default_spread
from gshard_moe.training.footprint import Device


class Topology(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in chips
    network_gbps: float = NETWORK_GBPS  # from each GPU to other hosts; a TPU slice needs none

    @classmethod
    def parse(cls, text: str, network_gbps: float = NETWORK_GBPS) -> Self:
        if not network_gbps > 0:
            raise UserError(f"--network_gbps must be above 0, as in 400; got {network_gbps}.")
        name, _, shape = text.lower().partition(":")
        if name not in CHIPS:
            raise UserError(f"Unknown chip '{name}' in --topology. {suggest(name, CHIPS)}")
        rank = max(CHIPS[name].dimensions, 1)
        if not re.fullmatch("x".join([r"[1-9]\d{0,4}"] * rank), shape):
            raise UserError(
                f"Write a {name} topology in chips, as in {name}:{'x'.join('4' * rank)}."
            )
        return cls(name, tuple(map(int, shape.split("x"))), network_gbps)

    @property
    def chip(self) -> Chip:
        return CHIPS[self.name]

    @property
    def device(self) -> Device:
        return Device(self.chip.kind)

    @property
    def is_tpu(self) -> bool:
        return self.device.is_tpu

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def devices(self) -> int:
        return self.chips * self.chip.devices

    @property
    def device_memory(self) -> int:
        return self.chip.memory // self.chip.devices

    def mesh(self, config: Config, sizes: MeshSizes = None) -> dict[str, int]:
        """The size of each axis in the mesh that `train` would build here."""
        host_gpus = 0 if self.is_tpu else min(self.devices, HOST_GPUS)
        spread = default_spread(config.model, config.sharding, host_gpus)
        return mesh_sizes(sizes, self.devices, config.model.num_experts, spread)

    def __str__(self) -> str:
        return f"{self.name}:{'x'.join(map(str, self.shape))}"
