"""Published figures for the accelerators that we know."""

from typing import NamedTuple

GIB = 2**30

HOST_GPUS = 8
NETWORK_GBPS = 400  # from each GPU to other hosts, unless the user knows better


class Chip(NamedTuple):
    """Published figures for one chip. docs/pods.md names the sources."""

    kind: str  # as JAX reports it
    devices: int  # that JAX sees
    dimensions: int  # of its network; 0 for a switch
    memory: int  # of a GPU, what its driver reports
    flops: float  # per second, in bfloat16
    memory_bandwidth: float  # bytes per second
    link_bandwidth: float  # bytes per second, one way: one TPU link, or a GPU's NVLinks or PCIe


CHIPS = {
    "v3": Chip("TPU v3", 2, 2, 32 * GIB, 123e12, 900e9, 70e9),
    "v4": Chip("TPU v4", 1, 3, 32 * GIB, 275e12, 1200e9, 50e9),
    "v5e": Chip("TPU v5 lite", 1, 2, 16 * GIB, 197e12, 819e9, 50e9),
    "v5p": Chip("TPU v5", 1, 3, 95 * GIB, 459e12, 2765e9, 100e9),
    "v6e": Chip("TPU v6 lite", 1, 2, 32 * GIB, 918e12, 1638e9, 100e9),
    "v7": Chip("TPU7x", 2, 3, 192 * GIB, 2307e12, 7380e9, 100e9),
    "l4": Chip("NVIDIA L4", 1, 0, 23_659_151_360, 121e12, 300e9, 32e9),
    "a100-40gb": Chip("NVIDIA A100-SXM4-40GB", 1, 0, 42_298_834_944, 312e12, 1555e9, 300e9),
    "a100": Chip("NVIDIA A100-SXM4-80GB", 1, 0, 85_100_068_864, 312e12, 2039e9, 300e9),
    "h100": Chip("NVIDIA H100 80GB HBM3", 1, 0, 84_942_979_072, 989e12, 3350e9, 450e9),
    "h200": Chip("NVIDIA H200", 1, 0, 143_156 * 2**20, 989e12, 4800e9, 450e9),
    "b200": Chip("NVIDIA B200", 1, 0, 191_502_876_672, 2250e12, 7672e9, 900e9),
}
# JAX has two names for some TPUs.
_OTHER_KINDS = {"TPU v5e": "v5e", "TPU v5p": "v5p", "TPU v6e": "v6e", "TPU7": "v7"}


def chip_of(device_kind: str) -> Chip | None:
    if device_kind in _OTHER_KINDS:
        return CHIPS[_OTHER_KINDS[device_kind]]
    return next((chip for chip in CHIPS.values() if chip.kind == device_kind), None)


def peak_flops(device_kind: str) -> float | None:
    """The bfloat16 FLOP/s of one device, if its chip is known."""
    chip = chip_of(device_kind)
    return chip.flops / chip.devices if chip else None
