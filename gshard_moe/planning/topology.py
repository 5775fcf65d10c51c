"""Chips, and the slices made of them."""

import math
import re
from typing import NamedTuple, Self

from gshard_moe.errors import UserError, suggest

GIB = 2**30


class Chip(NamedTuple):
    """Published figures for one chip. docs/pods.md names the sources."""

    kind: str  # as JAX reports it
    devices: int  # that JAX sees
    dimensions: int  # of its network; 0 for a switch
    memory: int
    flops: float  # a second, in bfloat16
    memory_bandwidth: float  # bytes a second
    link_bandwidth: float  # bytes a second, one way


CHIPS = {
    "v3": Chip("TPU v3", 2, 2, 32 * GIB, 140e12, 900e9, 100e9),
    "v4": Chip("TPU v4", 1, 3, 32 * GIB, 275e12, 1200e9, 45e9),
    "v5e": Chip("TPU v5 lite", 1, 2, 16 * GIB, 197e12, 820e9, 45e9),
    "v5p": Chip("TPU v5", 1, 3, 95 * GIB, 459e12, 2800e9, 90e9),
    "v6e": Chip("TPU v6 lite", 1, 2, 32 * GIB, 920e12, 1600e9, 90e9),
    "a100": Chip("NVIDIA A100-SXM4-80GB", 1, 0, 80 * GIB, 312e12, 2039e9, 300e9),
    "h100": Chip("NVIDIA H100 80GB HBM3", 1, 0, 80 * GIB, 989e12, 3350e9, 450e9),
}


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
    def is_tpu(self) -> bool:
        return self.chip.kind.startswith("TPU")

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
