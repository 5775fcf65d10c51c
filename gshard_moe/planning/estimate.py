"""The time of a step, by arithmetic on its shapes."""

import collections
import math
from typing import Any

import jax

from gshard_moe.models.sizes import step_flops
from gshard_moe.planning.topology import Topology
from gshard_moe.sharding.placement import device_bytes
from gshard_moe.training.footprint import item_size, passes_over_weights, stack_shares
from gshard_moe.training.step import TrainStep


def all_to_all_bytes(program: TrainStep) -> int:
    """What one device sends to and from experts in a step."""
    return round(sum(stack.traffic()["all-to-all"] for stack in stack_shares(program)))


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

    sent = _weight_traffic(program)
    for stack in stacks:
        sent.update(stack.traffic())
    # An all-to-all over a torus is bound by the links that cross its longest side.
    spread = program.mesh.shape["expert"] / chip.devices
    side = min(max(topology.shape), spread ** (1 / chip.dimensions)) if chip.dimensions else 0
    crossing = chip.link_bandwidth / chip.devices / (side / 8 if side > 2 else 1)
    rings = chip.link_bandwidth * max(2 * chip.dimensions, 1)
    seconds = {
        "compute": flops / (topology.chips * chip.flops),
        "update": state * chip.devices / chip.memory_bandwidth,
    }
    for collective, size in sent.items():
        if size:
            seconds[collective] = size / (crossing if collective == "all-to-all" else rings)
    return seconds


def _recomputed_flops(program: TrainStep) -> float:
    """The FLOPs of the forward pass that `model.remat` repeats in the backward pass."""
    model, data = program.config.model, program.config.data
    stacks, tokens = stack_shares(program), data.batch_rows * data.row_length
    if not model.remat:
        return 0
    if model.remat == "products":  # attention's scores and sums are not kept
        attentions = sum(s.layers * s.attentions for s in stacks)
        return 4 * attentions * model.attention_width * data.row_length * tokens
    forward = step_flops(program.config, program.vocab) / 3
    # What comes back from the experts is their last product.
    if model.remat == "exchanges":
        layers = sum(s.moe_layers for s in stacks if s.model.routing.capacity_factor)
        visits = layers * model.routing.top_k * tokens
        return forward - 2 * visits * model.expert_width * model.width
    return forward


def _weight_traffic(program: TrainStep) -> collections.Counter[str]:
    """The bytes that one device sends to gather sharded weights and to sum their gradients."""
    config, sizes = program.config, program.mesh.shape
    uses = passes_over_weights(config.model) * config.train.microbatches
    sent: Any = collections.Counter()
    for part, tree in program.state_shapes.weights.items():
        rules = config.sharding.rules_of(part if part in ("encoder", "decoder") else "embeddings")
        tokens = {axis for axis in (*rules["batch"], *rules["length"]) if sizes.get(axis, 1) > 1}
        names = jax.tree.leaves(program.optimizer.axes[part], lambda x: isinstance(x, tuple))
        trained = jax.tree.leaves(program.optimizer.trained[part])
        for w, axes, is_trained in zip(jax.tree.leaves(tree), names, trained, strict=True):
            split = {
                name: {a for a in rules[name] if a in tokens}
                for name, entry in zip(axes, w.sharding.spec, strict=True)
                if entry
            }
            gathered = math.prod(sizes[a] for n, own in split.items() if n != "expert" for a in own)
            size = device_bytes(w)
            sent["all-gather"] += uses * (gathered - 1) * size * item_size(program) / 4
            if is_trained:
                sent["reduce-scatter"] += (gathered - 1) * size
                sent["all-reduce"] += 2 * size * bool(tokens.difference(*split.values()))
    return sent
