"""Published figures for the accelerators that we know."""

from typing import NamedTuple

GIB = 2**30


class Chip(NamedTuple):
    """Published figures for one chip. docs/pods.md names the sources."""

    kind: str  # as JAX reports it
    devices: int  # that JAX sees
    dimensions: int  # of its network; 0 for a switch
    memory: int  # of a GPU, what its driver reports
    flops: float  # per second, in bfloat16
    memory_bandwidth: float  # bytes per second
    link_bandwidth: float  # bytes per second, one way: one TPU link, or all of a GPU's NVLinks


CHIPS = {
    "v3": Chip("TPU v3", 2, 2, 32 * GIB, 123e12, 900e9, 70e9),
    "v4": Chip("TPU v4", 1, 3, 32 * GIB, 275e12, 1200e9, 50e9),
    "v5e": Chip("TPU v5 lite", 1, 2, 16 * GIB, 197e12, 819e9, 50e9),
    "v5p": Chip("TPU v5", 1, 3, 95 * GIB, 459e12, 2765e9, 100e9),
    "v6e": Chip("TPU v6 lite", 1, 2, 32 * GIB, 918e12, 1638e9, 100e9),
    "a100": Chip("NVIDIA A100-SXM4-80GB", 1, 0, 85_100_068_864, 312e12, 2039e9, 300e9),
    "h100": Chip("NVIDIA H100 80GB HBM3", 1, 0, 84_942_979_072, 989e12, 3350e9, 450e9),
}


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if chip.kind == device_kind), None)


def peak_flops(device_kind: str) -> float | None:
    """The bfloat16 FLOP/s of one device, if its chip is known."""
    chip = chip_of(device_kind)
    return chip.flops / chip.devices if chip else None
