"""A number and arrangement of chips, written as in `v5e:4x4` or `h100:8`."""

import math
import re
from typing import NamedTuple, Self

from gshard_moe.errors import UserError, suggest
from gshard_moe.hardware.chips import CHIPS, Chip
from gshard_moe.training.footprint import Device


class Topology(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in chips

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, shape = text.lower().partition(":")
        if name not in CHIPS:
            raise UserError(f"Unknown chip '{name}' in --topology. {suggest(name, CHIPS)}")
        rank = max(CHIPS[name].dimensions, 1)
        if not re.fullmatch("x".join([r"[1-9]\d{0,4}"] * rank), shape):
            raise UserError(
                f"Write a {name} topology in chips, as in {name}:{'x'.join('4' * rank)}."
            )
        return cls(name, tuple(map(int, shape.split("x"))))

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

    def __str__(self) -> str:
        return f"{self.name}:{'x'.join(map(str, self.shape))}"
