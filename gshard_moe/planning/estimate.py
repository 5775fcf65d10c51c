"""The time of a step, by arithmetic on its shapes."""

import collections
import math
from collections.abc import Iterator, Mapping

import numpy as np

from gshard_moe.hardware.chips import HOST_GPUS
from gshard_moe.models.sizes import forward_flops, step_flops
from gshard_moe.planning.topology import Topology
from gshard_moe.sharding.placement import device_bytes
from gshard_moe.training.footprint import Transfer, item_size, passes_over_weights, stack_shares
from gshard_moe.training.step import TrainStep


def all_to_all_bytes(program: TrainStep) -> int:
    """What one device sends to and from experts in a step."""
    return round(sum(own.size for own in _traffic(program) if own.collective == "all-to-all"))


def step_seconds(program: TrainStep, topology: Topology) -> dict[str, float]:
    """The time of each part of a step, at the chip's published peak and with no overlap."""
    config, chip, stacks = program.config, topology.chip, stack_shares(program)
    padded = program.row_AB.size / config.data.batch_rows
    flops = (step_flops(config, program.vocab) + _recomputed_flops(program)) * padded
    flops *= sum(s.layers * s.repetition() for s in stacks) / sum(s.layers for s in stacks)
    if not topology.is_tpu and config.model.dtype == "float32":
        flops *= 2  # TF32 runs at half the rate; a TPU multiplies float32 in bfloat16
    # The update reads and writes the weights and the optimizer's state, and reads the gradients.
    state = 3 * device_bytes(program.state_shapes.weights)
    state += 2 * device_bytes(program.state_shapes.optimizer)

    seconds: dict[str, float] = collections.defaultdict(float)
    seconds["compute"] = flops / (topology.chips * chip.flops)
    seconds["update"] = state * chip.devices / chip.memory_bandwidth
    rate = _tpu_rate if topology.is_tpu else _gpu_rate
    for transfer in _traffic(program):
        seconds[transfer.collective] += transfer.size / rate(transfer, program.mesh.shape, topology)
    return dict(seconds)


def _tpu_rate(transfer: Transfer, mesh: Mapping[str, int], topology: Topology) -> float:
    """The bytes per second at which one device can send."""
    chip = topology.chip
    if transfer.collective != "all-to-all":
        return chip.link_bandwidth * 2 * chip.dimensions  # rings use every link
    # An all-to-all over a torus is bound by the links that cross its longest side.
    spread = mesh["expert"] / chip.devices
    side = min(max(topology.shape), spread ** (1 / chip.dimensions))
    return chip.link_bandwidth / chip.devices / (side / 8 if side > 2 else 1)


def _gpu_rate(transfer: Transfer, mesh: Mapping[str, int], topology: Topology) -> float:
    """As `_tpu_rate`. The slower of a host's own links and the network decides."""
    peers, hosts = _reach(mesh, transfer.axes)
    if hosts == 1:
        return topology.chip.link_bandwidth
    neighbours = peers / hosts  # on one host
    crossing = (peers - neighbours) / (peers - 1)  # the share of the bytes that leaves the host
    if transfer.collective == "collective-permute":
        crossing = 1  # all stages wait for the slowest
    elif transfer.collective != "all-to-all":
        crossing /= neighbours  # they need the same bytes, which cross only once
    return min(topology.chip.link_bandwidth, topology.network_gbps * 1e9 / 8 / crossing)


def _reach(mesh: Mapping[str, int], axes: frozenset[str]) -> tuple[int, int]:
    """How many GPUs take part in a collective over `axes`, and on how many hosts at most."""
    # JAX lays GPUs out in order, so the last axes are the first to lie within a host.
    host_grid = np.arange(math.prod(mesh.values())).reshape(*mesh.values()) // HOST_GPUS
    along = [i for i, axis in enumerate(mesh) if axis in axes]
    peers = math.prod(host_grid.shape[i] for i in along)
    host_PG = np.moveaxis(host_grid, along, range(len(along))).reshape(peers, -1)
    changes_G = np.count_nonzero(np.diff(host_PG, axis=0), axis=0)
    return peers, 1 + int(changes_G.max())


def _traffic(program: TrainStep) -> list[Transfer]:
    """All that one device sends in a step, summed by collective and axes."""
    transfers = list(_weight_traffic(program))
    for stack in stack_shares(program):
        transfers += stack.traffic()
    sizes: dict[tuple[str, frozenset[str]], float] = collections.defaultdict(float)
    for collective, axes, size in transfers:
        sizes[collective, axes] += size
    return [Transfer(*key, size) for key, size in sizes.items() if size]


def _recomputed_flops(program: TrainStep) -> float:
    """The FLOPs of the forward pass that `model.remat` repeats in the backward pass."""
    model, data = program.config.model, program.config.data
    stacks, tokens = stack_shares(program), data.batch_rows * data.row_length
    if not model.remat:
        return 0
    if model.remat == "products":  # attention's scores and sums are not kept
        attentions = sum(s.layers * s.attentions for s in stacks)
        return 4 * attentions * model.attention.width * data.row_length * tokens
    forward = forward_flops(program.config, program.vocab)
    # What comes back from the experts is their last product.
    if model.remat == "exchanges":
        layers = sum(s.moe_layers for s in stacks if s.model.routing.capacity_factor)
        visits = layers * model.routing.top_k * tokens
        return forward - 2 * visits * model.expert_width * model.width
    return forward


def _weight_traffic(program: TrainStep) -> Iterator[Transfer]:
    """What one device sends to gather sharded weights and to sum their gradients."""
    config, sizes = program.config, program.mesh.shape
    uses = passes_over_weights(config.model) * config.train.microbatches
    for (part, *_), w, axes, is_trained in program.weights():
        rules = config.sharding.rules_of(part if part in ("encoder", "decoder") else "embeddings")
        tokens = {axis for axis in (*rules["batch"], *rules["length"]) if sizes.get(axis, 1) > 1}
        split = {
            name: {a for a in rules[name] if a in tokens}
            for name, entry in zip(axes, w.sharding.spec, strict=True)
            if name and entry
        }
        gathering = frozenset(a for n, own in split.items() if n != "expert" for a in own)
        size = device_bytes(w)
        missing = (math.prod(sizes[axis] for axis in gathering) - 1) * size
        rounded = min(item_size(program) / w.dtype.itemsize, 1)
        yield Transfer("all-gather", gathering, uses * missing * rounded)
        if is_trained:
            yield Transfer("reduce-scatter", gathering, missing)
            if copies := frozenset(tokens.difference(*split.values())):
                yield Transfer("all-reduce", copies, 2 * size)
