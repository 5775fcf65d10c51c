"""Whether an all-to-all arrives, and how fast."""

import logging
import math
import socket
import statistics
import time

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from gshard_moe.cluster.deadline import deadline
from gshard_moe.errors import Doubt, RunError
from gshard_moe.hardware.chips import chip_of
from gshard_moe.hardware.memory import format_bytes
from gshard_moe.planning.estimate import all_to_all_bytes
from gshard_moe.training.step import TrainStep

log = logging.getLogger(__name__)

_WORDS = {"cpu": 2**20, "gpu": 2**24, "tpu": 2**24}  # on each device
_ROUNDS = 5
_SECONDS = 120  # which include compiling, and starting NCCL
_SLOW = 0.02  # of the chip's own links. InfiniBand reaches a tenth of NVLink, and TCP a hundredth
_ADVICE = (
    "Check the firewall between the hosts. On GPUs, NCCL_DEBUG=INFO shows which network NCCL "
    "takes, and NCCL_SOCKET_IFNAME and NCCL_IB_HCA choose another."
)


def check_exchange(program: TrainStep) -> str:
    """Tries an all-to-all among the devices that share the experts, or else among all."""
    mesh, device = program.mesh, jax.local_devices()[0]
    if mesh.size == 1:
        return "none is needed on one device"
    axes = ("expert",) if mesh.shape["expert"] > 1 else mesh.axis_names
    peers = math.prod(mesh.shape[axis] for axis in axes)
    words = _WORDS[device.platform] // peers
    with deadline(_SECONDS, f"An all-to-all did not end within {_SECONDS} s. {_ADVICE}"):
        try:
            wrong, seconds = _exchange(mesh, axes, peers, words)
        except jax.errors.JaxRuntimeError as error:  # the others may never come to hear of it
            log.error("The all-to-all failed on %s: %s", socket.gethostname(), error)
            raise RunError(f"It failed on {socket.gethostname()}. {_ADVICE}") from None
    if wrong:
        raise RunError(f"{wrong:,} values arrived changed. A device or a link is faulty.")
    rate = 4 * words * (peers - 1) / seconds
    found = f"{format_bytes(rate)}/s from each of {peers} devices"
    if sent := all_to_all_bytes(program):
        found += f", or about {sent / rate:.2g} s for the tokens of a step"
    chip = chip_of(device.device_kind)
    if chip and rate < _SLOW * chip.link_bandwidth:
        raise Doubt(f"Only {found}. {_ADVICE}")
    return found


def _exchange(
    mesh: jax.sharding.Mesh, axes: tuple[str, ...], peers: int, words: int
) -> tuple[int, float]:
    """How many values are wrong on all devices, and the seconds that one exchange takes."""
    spread = PartitionSpec(mesh.axis_names)

    def message(sender: jax.Array, receiver: jax.Array) -> jax.Array:
        return (sender * peers + receiver)[:, None] + jnp.arange(words)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(), out_specs=spread)
    def write() -> jax.Array:
        return message(jax.lax.axis_index(axes), jnp.arange(peers))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=spread, out_specs=spread)
    def send(x_PW: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(x_PW, axes, 0, 0, tiled=True)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=spread, out_specs=PartitionSpec())
    def count_wrong(x_PW: jax.Array) -> jax.Array:
        expected_PW = message(jnp.arange(peers), jax.lax.axis_index(axes))
        return jax.lax.psum((x_PW != expected_PW).sum(), mesh.axis_names)

    x, seconds = write(), []
    wrong = int(count_wrong(send(x)))
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        send(x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return wrong, statistics.median(seconds)
