"""Memory and time of a step, by arithmetic on its shapes."""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.config import ModelConfig
from gshard_moe.kernels.choice import loss_chunk
from gshard_moe.models.sizes import step_flops
from gshard_moe.planning.topology import Topology
from gshard_moe.routing import expert_capacity
from gshard_moe.training.step import TrainStep


def memory(program: TrainStep, topology: Topology) -> dict[str, int]:
    """Bytes on one device, by kind."""
    weights, stacks = device_bytes(program.state_shapes.weights), _stacks(program)
    # With rematerialisation, a device holds the insides of only one period at a time.
    activations = sum(s.kept(topology) for s in stacks)
    if program.config.model.remat:
        activations += max(s.period(topology) for s in stacks)
    count = program.placement.count
    tokens = math.prod(program.batch_shape.shape[1:]) // count("group", "embeddings")
    vocab = (program.vocab.target or program.vocab.source) // count("vocab", "embeddings")
    return {
        "weights": weights,
        "optimizer": device_bytes(program.state_shapes.optimizer),
        "gradients": weights * (2 if program.config.train.microbatches > 1 else 1),
        "activations": round(activations) + 4 * min(tokens * vocab, loss_chunk("tpu")),
    }


def all_to_all_bytes(program: TrainStep) -> int:
    """What one device sends to and from experts in a step."""
    return round(sum(stack.traffic()["all-to-all"] for stack in _stacks(program)))


def step_seconds(program: TrainStep, topology: Topology) -> dict[str, float]:
    """With every part at its published peak, and none overlapping another."""
    config, chip, stacks = program.config, topology.chip, _stacks(program)
    padded = program.row_AB.size / config.data.batch_rows
    flops = (step_flops(config, program.vocab) + _recomputed_flops(program)) * padded
    flops *= sum(s.layers * s.repetition() for s in stacks) / sum(s.layers for s in stacks)
    if not topology.is_tpu and config.model.dtype == "float32":
        flops *= 2  # TF32 runs at half the rate; a TPU multiplies float32 in bfloat16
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
    return {
        "compute": flops / (topology.chips * chip.flops),
        "update": state * chip.devices / chip.memory_bandwidth,
        **{
            k: size / (crossing if k == "all-to-all" else rings) for k, size in sent.items() if size
        },
    }


def device_bytes(tree: Any) -> int:
    shapes = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in shapes)


def _recomputed_flops(program: TrainStep) -> float:
    """Those of the forward pass that `model.remat` has the backward pass repeat."""
    model, data = program.config.model, program.config.data
    stacks, tokens = _stacks(program), data.batch_rows * data.row_length
    if not model.remat:
        return 0
    if model.remat == "products":  # attention's scores and sums are not kept
        attentions = sum(s.layers * s.attentions for s in stacks)
        return 4 * attentions * model.attention_width * data.row_length * tokens
    forward = step_flops(program.config, program.vocab) / 3
    # What comes back from the experts is their last product.
    if model.remat == "exchanges" and model.routing.capacity_factor:
        visits = sum(s.moe_layers for s in stacks) * model.routing.top_k * tokens
        return forward - 2 * visits * model.expert_width * model.width
    return forward


def _passes(model: ModelConfig) -> int:
    """How often a step multiplies by a weight, apart from taking the weight's gradient."""
    return 3 if model.remat in (True, "exchanges") else 2


def _weight_traffic(program: TrainStep) -> collections.Counter[str]:
    """Gradients are summed over the devices that saw other tokens, and split weights gathered."""
    config, sizes = program.config, program.mesh.shape
    uses = _passes(config.model) * config.train.microbatches
    sent: Any = collections.Counter()
    for part, tree in program.state_shapes.weights.items():
        rules = config.sharding.rules_of(part if part in ("encoder", "decoder") else "embeddings")
        tokens = {axis for axis in (*rules["batch"], *rules["length"]) if sizes.get(axis, 1) > 1}
        names = jax.tree.leaves(program.optimizer.axes[part], lambda x: isinstance(x, tuple))
        for w, axes in zip(jax.tree.leaves(tree), names, strict=True):
            split = {
                name: {a for a in rules[name] if a in tokens}
                for name, entry in zip(axes, w.sharding.spec, strict=True)
                if entry
            }
            gathered = math.prod(sizes[a] for n, own in split.items() if n != "expert" for a in own)
            size = device_bytes(w)
            sent["all-gather"] += uses * (gathered - 1) * size * _item(program) / 4
            sent["reduce-scatter"] += (gathered - 1) * size
            sent["all-reduce"] += 2 * size * bool(tokens.difference(*split.values()))
    return sent


def _item(program: TrainStep) -> int:
    return jnp.dtype(program.config.model.dtype).itemsize


class _Stack:
    """One device's share of the encoder or the decoder, in one microbatch."""

    def __init__(self, program: TrainStep, part: str, layers: int, attentions: int) -> None:
        self.program, self.model, self.item = program, program.config.model, _item(program)
        self.layers, self.attentions = layers, attentions
        self.parts = parts = {
            name: program.placement.count(name, part)
            for name in program.config.sharding.rules_of(part)
        }
        _, rows, self.length = program.batch_shape.shape
        self.tokens = rows * self.length / (parts["batch"] * parts["length"])
        self.stream = self.tokens * self.model.width * self.item  # before any split of the width
        # A stage works on its own layers only, and also while the pipeline fills and drains.
        periods = max(layers // self.model.moe_every, 1)
        ticks = 1 + (parts["layer"] - 1) / program.placement.microbatches(part)
        self.share = math.ceil(periods / parts["layer"]) / periods * ticks
        self.slots, self.moe_layers = 0.0, 0
        if (E := self.model.num_experts) > 1:
            size, routing = self.model.routing.group_size, self.model.routing
            capacity = expert_capacity(routing.capacity_factor or 1, size, E, routing.top_k)
            self.slots = rows * self.length / parts["group"] / size * E * capacity
            self.moe_layers = layers // self.model.moe_every
        self.buffer = self.slots * self.model.width * self.item / parts["embed"]  # one exchange

    def repetition(self) -> float:
        """The work of all devices over the work that there is."""
        parts = self.parts
        busy = parts["batch"] * parts["length"] * min(parts["heads"], parts["mlp"])
        return self.program.mesh.size / busy * self.share

    def kept(self, topology: Topology) -> float:
        """What the forward pass keeps for the backward one."""
        remat = self.model.remat
        if not remat:
            return self._insides(self.layers, topology) * self.share
        periods = math.ceil(self.layers / self.model.moe_every)
        size = periods * self.stream / self.parts["embed"]
        if remat in ("exchanges", "products") and self.model.routing.capacity_factor:
            size += 2 * self.moe_layers * self.buffer
        if remat == "products":
            size += self._products()
        return size * self.share

    def period(self, topology: Topology) -> float:
        return self._insides(self.model.moe_every, topology) / self.parts["layer"]

    def traffic(self) -> dict[str, float]:
        model, parts = self.model, self.parts
        turns = self.program.config.train.microbatches * self.share

        def sent(size: float, name: str, passes: int) -> float:
            return passes * turns * size * (parts[name] - 1) / parts[name]

        keys = (
            2 * self.tokens * parts["length"] * model.attention_width * self.item / parts["heads"]
        )
        attentions = self.layers * self.attentions
        # Dropless routing repeats its all-to-alls in the backward pass, whatever `remat` is.
        exchanges = 3 if model.remat is True or not model.routing.capacity_factor else 2
        return {
            "all-to-all": 2 * self.moe_layers * sent(self.buffer, "expert", exchanges),
            "all-reduce": 2 * attentions * sent(self.stream, "heads", _passes(model))
            + 2 * self.layers * sent(self.stream, "mlp", _passes(model)),
            "all-gather": attentions * sent(keys, "length", 3 if model.remat else 2),
            "collective-permute": 2 * self.attentions * self.stream * (parts["layer"] > 1),
        }

    def _products(self) -> float:
        """The results of the products with weights, but for those that an exchange holds."""
        model, parts, tokens = self.model, self.parts, self.tokens
        output = self.stream / parts["embed"]
        attention = output + 3 * tokens * model.attention_width * self.item / parts["heads"]
        unit = (2 if model.activation == "swiglu" else 1) * self.item / parts["mlp"]
        dense = output + tokens * model.hidden * unit
        rows = self.slots + tokens * model.shared_experts if self.slots else tokens
        sparse = rows * model.expert_width * unit  # it ends a period, whose result is kept anyway
        places = self.layers // model.moe_every
        feed_forwards = (self.layers - places) * dense + places * sparse
        return self.layers * self.attentions * attention + feed_forwards

    def _insides(self, layers: int, topology: Topology) -> float:
        model, parts, tokens, item = self.model, self.parts, self.tokens, self.item
        sublayer = 3 * self.stream / parts["embed"]  # the residual, its norm and the dropout mask
        heads = (2 + 2 * parts["length"]) * model.attention_width * item
        attention = sublayer + tokens * (heads + 8 * model.heads * self.length) / parts["heads"]
        saved = 3 if model.activation == "swiglu" else 1  # tensors of the hidden width
        dense = sublayer + saved * tokens * model.hidden * item / parts["mlp"]
        hidden = saved * model.expert_width * item / parts["mlp"]
        sparse = sublayer + tokens * hidden
        if self.slots:
            sparse = sublayer + self.slots * (2 * model.width * item / parts["embed"] + hidden)
            sparse += tokens * (3 * 4 * model.num_experts + model.shared_experts * hidden)
            if model.routing.dispatch == "einsum" or (
                model.routing.dispatch == "auto" and topology.is_tpu
            ):
                sparse += 2 * model.routing.group_size * self.slots * item
        places = layers // model.moe_every
        return layers * self.attentions * attention + (layers - places) * dense + places * sparse


def _stacks(program: TrainStep) -> list[_Stack]:
    model = program.config.model
    if not model.encoder_layers:
        return [_Stack(program, "decoder", model.decoder_layers, 1)]
    return [
        _Stack(program, "encoder", model.encoder_layers, 1),
        _Stack(program, "decoder", model.decoder_layers, 2),
    ]
