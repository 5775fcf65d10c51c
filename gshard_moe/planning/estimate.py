"""Memory and time of a step, by arithmetic on its shapes."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.layers.softmax_loss import ACCELERATOR_CHUNK
from gshard_moe.planning.topology import Topology
from gshard_moe.routing import expert_capacity
from gshard_moe.sharding.layout import shard_count
from gshard_moe.training.cost import moe_layers, step_flops
from gshard_moe.training.step import TrainStep


def memory(program: TrainStep, topology: Topology) -> dict[str, int]:
    """Bytes on one device, by kind."""
    weights = _bytes(program.state_shapes.weights)
    return {
        "weights": weights,
        "optimizer": _bytes(program.state_shapes.optimizer),
        "gradients": weights * (2 if program.config.train.microbatches > 1 else 1),
        "activations": _activations(program, topology),
    }


def all_to_all_bytes(program: TrainStep) -> int:
    """What one device sends in a step."""
    model, parts = program.config.model, program.mesh.shape["expert"]
    passes = 6 if model.remat else 4
    buffer = _slots(program) * model.width * jnp.dtype(model.dtype).itemsize
    count = passes * moe_layers(model) * program.config.train.microbatches
    return count * buffer * (parts - 1) // parts


def step_seconds(program: TrainStep, topology: Topology) -> dict[str, float]:
    """With every part at its published peak, and none overlapping another."""
    config, chip, mesh = program.config, topology.chip, program.mesh.shape
    padded = program.row_AB.size / config.data.batch_rows
    flops = step_flops(config, program.vocab) * padded * (4 / 3 if config.model.remat else 1)
    if not topology.is_tpu and config.model.dtype == "float32":
        flops *= 2  # TF32 runs at half the rate; a TPU multiplies float32 in bfloat16

    # An all-to-all over a torus is bound by the links that cross its longest side.
    spread = mesh["expert"] / chip.devices
    side = min(max(topology.shape), spread ** (1 / chip.dimensions)) if chip.dimensions else 0
    link = chip.link_bandwidth / chip.devices
    sizes = memory(program, topology)
    replicated = sum(
        _bytes(w) for w in jax.tree.leaves(program.state_shapes.weights) if _copies(w, program) > 1
    )
    return {
        "compute": flops / (topology.chips * chip.flops),
        "update": (3 * sizes["weights"] + 2 * sizes["optimizer"])
        * chip.devices
        / chip.memory_bandwidth,
        "all-to-all": all_to_all_bytes(program) / link * (side / 8 if side > 2 else 1),
        "all-reduce": 2 * replicated / (chip.link_bandwidth * max(2 * chip.dimensions, 1)),
    }


def _bytes(tree: Any) -> int:
    shapes = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in shapes)


def _copies(x: Any, program: TrainStep) -> int:
    return program.mesh.size * math.prod(x.sharding.shard_shape(x.shape)) // math.prod(x.shape)


def _tokens(program: TrainStep) -> int:
    """Of one side of one microbatch, on one device."""
    _, rows, length = program.batch_shape.shape
    return rows * length // shard_count("batch", program.mesh)


def _slots(program: TrainStep) -> int:
    """Of one MoE layer, on one device."""
    model = program.config.model
    if model.num_experts == 1:
        return 0
    size, k = model.routing.group_size, model.routing.top_k
    capacity = expert_capacity(model.routing.capacity_factor or 1, size, model.num_experts, k)
    return _tokens(program) // size * model.num_experts * capacity


def _activations(program: TrainStep, topology: Topology) -> int:
    """What the forward pass keeps for the backward one, and the logits."""
    model, length = program.config.model, program.config.data.row_length
    tokens, slots, split = _tokens(program), _slots(program), program.mesh.shape["model"]
    item = jnp.dtype(model.dtype).itemsize
    sublayer = 3 * tokens * model.width * item  # the residual, its norm and the dropout mask
    attention = (
        sublayer + tokens * (4 * model.attention_width * item + 8 * model.heads * length) // split
    )
    saved = 3 if model.activation == "swiglu" else 1  # tensors of the hidden width
    dense = sublayer + saved * tokens * model.hidden * item // split
    hidden = saved * model.expert_width // split
    sparse = sublayer + (slots or tokens) * (2 * model.width + hidden) * item
    if slots:
        sparse += tokens * (3 * 4 * model.num_experts + model.shared_experts * hidden * item)
        if model.routing.dispatch == "einsum" or (
            model.routing.dispatch == "auto" and topology.is_tpu
        ):
            sparse += 2 * model.routing.group_size * slots * item

    def stack(layers: int, attentions: int) -> int:
        places = layers // model.moe_every
        return layers * attentions * attention + (layers - places) * dense + places * sparse

    if model.remat:
        periods = math.ceil((model.encoder_layers + model.decoder_layers) / model.moe_every)
        kept = periods * tokens * model.width * item + stack(model.moe_every, 2)
    else:
        kept = stack(model.encoder_layers, 1) + stack(model.decoder_layers, 2)
    vocab = (program.vocab.target or program.vocab.source) // split
    return kept + 4 * min(tokens * vocab, ACCELERATOR_CHUNK)
