"""What one device holds and sends in a training step, by arithmetic on its shapes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gshard_moe.config import ModelConfig
from gshard_moe.config.model import StackName
from gshard_moe.hardware.memory import require_memory
from gshard_moe.kernels.choice import HOPPER_TILE, loss_chunk, tiles_experts
from gshard_moe.routing import expert_capacity
from gshard_moe.routing.dispatch.dropless import SLACK
from gshard_moe.routing.dispatch.exchange import FEWEST_SLOTS
from gshard_moe.routing.stacks import stack_config
from gshard_moe.sharding.placement import device_bytes
from gshard_moe.training.optimizer import only_trained
from gshard_moe.training.step import TrainStep

_WORKSPACE = 2**25  # of cuBLAS


class Device(NamedTuple):
    """What decides the kernels, and so what they hold."""

    kind: str  # as JAX reports it
    keeps_scores: bool = True  # which a fused attention kernel does not

    @property
    def is_tpu(self) -> bool:
        return self.kind.startswith("TPU")


class Transfer(NamedTuple):
    """What one device sends in a step, to its peers along some mesh axes."""

    collective: str
    axes: frozenset[str]
    size: float  # in bytes


def memory(program: TrainStep, device: Device) -> dict[str, int]:
    """Bytes on one device, by kind."""
    weights, stacks = device_bytes([w.shape for w in program.weights()]), stack_shares(program)
    # With rematerialisation, a device holds the insides of only one period at a time.
    activations = sum(s.kept(device) for s in stacks)
    if program.config.model.remat:
        activations += max(s.period(device) for s in stacks)
    trained = only_trained(program.optimizer.trained, program.state_shapes.weights)
    count = program.placement.count
    tokens = math.prod(program.batch_shape.shape[1:]) // count("group", "embeddings")
    vocab = (program.vocab.target or program.vocab.source) // count("vocab", "embeddings")
    activations = round(activations) + 4 * min(tokens * vocab, loss_chunk("tpu"))
    return {
        "weights": weights,
        "optimizer": device_bytes(program.state_shapes.optimizer),
        "gradients": device_bytes(trained) * (2 if program.config.train.microbatches > 1 else 1),
        "activations": activations,
        "scratch": _scratch(program, activations),
    }


def _scratch(program: TrainStep, activations: int) -> int:
    """What a compiler adds. The shares are fitted to the figures in docs/pods.md.

    Without rematerialisation it keeps every weight's rounded copy, and more of each layer than we
    count. With it, the update's temporaries are the most.
    """
    model, frozen = program.config.model, jax.tree.leaves(program.base_shapes)
    weights = device_bytes(program.state_shapes.weights)
    copies = 0.3 * weights if model.remat else 0.5 * (weights + activations)
    # Frozen weights are read in place, but for the period at hand and any that change their type.
    converted = [] if model.remat else [w for w in frozen if w.dtype != model.dtype]
    copies += sum(device_bytes(w) / w.dtype.itemsize * item_size(program) for w in converted)
    copies += device_bytes(frozen) * model.moe_every / (model.encoder_layers + model.decoder_layers)
    return round(copies + _gathered(program)) + _WORKSPACE


def _gathered(program: TrainStep) -> float:
    """The largest period whose weights are split by width: gathered, and with their gradients."""
    periods = {"encoder": 0.0, "decoder": 0.0}
    for (part, *_), w, axes, _ in program.weights():
        split = [name for name in axes if name in ("weight_embed", "expert_embed")]
        if part in periods and split and (parts := program.placement.count(split[0], part)) > 1:
            periods[part] += parts * device_bytes(w) / w.sharding.shard_shape(w.shape)[0]
    return max(periods.values()) * (1 + item_size(program) / 4)


def on_own_devices(program: TrainStep) -> dict[str, int]:
    """`memory`, for a program whose devices are attached."""
    kind = program.mesh.devices.flat[0].device_kind
    is_plain = program.kernels()["attention"] == "reference"
    return memory(program, Device(kind, is_plain or program.config.model.changes_scores))


def checkpoint_bytes(program: TrainStep) -> int:
    """Before compression."""
    return _bytes(program.state_shapes)


def workdir_bytes(program: TrainStep) -> int:
    """The newest checkpoints, the best, one being written, one before a decay, and LoRA's first."""
    train = program.config.train
    count = train.keep_checkpoints + 2 + (train.optimizer.schedule == "wsd")
    return count * checkpoint_bytes(program) + _bytes(program.base_shapes)


def validation_bytes(program: TrainStep) -> int:
    """What LoRA's validation adds on a device: merged weights, and decoding's copy of them."""
    shapes = [x.shape for x in program.weights() if program.base_shapes and not x.is_trained]
    return 2 * sum(4 * device_bytes(w) // w.dtype.itemsize for w in shapes)


def _bytes(shapes: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def require_room(program: TrainStep) -> None:
    """Refuses a step that cannot fit. Half of the activations count, as their estimate is rough."""
    sizes = on_own_devices(program)
    activations = sizes["activations"] / 2
    state = sizes["weights"] + sizes["optimizer"] + sizes["gradients"]
    if activations > state:
        remedy = "Lower data.row_length or data.batch_rows, or raise train.microbatches"
    else:
        experts = "model.num_experts, " * (program.config.model.num_experts > 1)
        remedy = f"Lower {experts}model.width, model.hidden or the number of layers"
    remedy = f"{remedy}; or use more devices. `gshard-moe plan` shows where the memory goes."
    require_memory(program.mesh, state + activations, "A training step", remedy)


def require_room_to_validate(program: TrainStep) -> None:
    sizes = on_own_devices(program)
    size = sizes["weights"] + sizes["optimizer"] + validation_bytes(program)
    remedy = "Set train.eval_every to 0, or use more devices."
    require_memory(program.mesh, size, "Validation, which merges LoRA's adapters,", remedy)


def passes_over_weights(model: ModelConfig) -> int:
    """How often a step multiplies by a weight, apart from taking the weight's gradient."""
    return 3 if model.remat in (True, "exchanges") else 2


def item_size(program: TrainStep) -> int:
    return jnp.dtype(program.config.model.dtype).itemsize


class StackShare:
    """One device's share of the encoder or the decoder, in one microbatch."""

    def __init__(self, program: TrainStep, part: StackName, layers: int, attentions: int) -> None:
        self.program, self.item = program, item_size(program)
        self.model = stack_config(program.config.model, part)
        self.layers, self.attentions = layers, attentions
        self.rules = program.config.sharding.rules_of(part)
        self.parts = parts = {name: program.placement.count(name, part) for name in self.rules}
        _, rows, self.length = program.batch_shape.shape
        self.tokens = rows * self.length / (parts["batch"] * parts["length"])
        self.stream = self.tokens * self.model.width * self.item  # before any split of the width
        # A stage works on its own layers only, and also while the pipeline fills and drains.
        periods = max(layers // self.model.moe_every, 1)
        ticks = 1 + (parts["layer"] - 1) / program.placement.microbatches(part)
        self.share = math.ceil(periods / parts["layer"]) / periods * ticks
        self.slots, self.moe_layers = 0.0, 0
        self.in_rounds = not self.model.routing.capacity_factor and parts["expert"] > 1
        if (E := self.model.num_experts) > 1:
            size, routing = self.model.routing.group_size, self.model.routing
            factor = SLACK if self.in_rounds else routing.capacity_factor or 1
            capacity = expert_capacity(factor, size, E, routing.top_k)
            self.slots = rows * self.length / parts["group"] / size * E * capacity
            self.moe_layers = layers // self.model.moe_every
        self.buffer = self.slots * self.model.width * self.item / parts["embed"]  # one exchange

    def repetition(self) -> float:
        """The work of all devices over the work that there is."""
        parts = self.parts
        busy = parts["batch"] * parts["length"] * min(parts["heads"], parts["mlp"])
        return self.program.mesh.size / busy * self.share

    def kept(self, device: Device) -> float:
        """What the forward pass keeps for the backward one."""
        remat = self.model.remat
        if not remat:
            return self._insides(self.layers, device) * self.share
        periods = math.ceil(self.layers / self.model.moe_every)
        size = periods * self.stream / self.parts["embed"]
        has_exchanges = self.in_rounds or self.model.routing.capacity_factor
        if remat in ("exchanges", "products") and has_exchanges:
            size += 2 * self.moe_layers * self.buffer
        if remat == "products":
            size += self._products()
        return size * self.share

    def period(self, device: Device) -> float:
        size = self._insides(self.model.moe_every, device)
        if self.in_rounds:  # the gradients of a round's rows, which are held beside them
            hidden = self.slots * self.model.expert_width * self.item / self.parts["mlp"]
            size += 2 * self.buffer + hidden
        return size / self.parts["layer"]

    def traffic(self) -> Iterator[Transfer]:
        model, parts = self.model, self.parts
        turns = self.program.config.train.microbatches * self.share

        def sent(collective: str, name: str, size: float) -> Transfer:
            size *= turns * (parts[name] - 1) / parts[name]
            return Transfer(collective, frozenset(self.rules[name]), size)

        keys = (
            2
            * self.tokens
            * parts["length"]
            * model.attention.kv_width
            * self.item
            / parts["heads"]
        )
        attentions = self.layers * self.attentions
        exchanges = 3 if model.remat is True else 2
        yield sent("all-to-all", "expert", 2 * self.moe_layers * exchanges * self.buffer)
        sums = 2 * passes_over_weights(model) * self.stream
        yield sent("all-reduce", "heads", attentions * sums)
        yield sent("all-reduce", "mlp", self.layers * sums)
        yield sent("all-gather", "length", attentions * (3 if model.remat else 2) * keys)
        if parts["layer"] > 1:
            handed_on = 2 * self.attentions * self.stream
            yield Transfer("collective-permute", frozenset(self.rules["layer"]), handed_on)

    def _products(self) -> float:
        """The results of the products with weights, but for those that an exchange holds."""
        model, parts, tokens = self.model, self.parts, self.tokens
        output = self.stream / parts["embed"]
        projected = model.attention.width + 2 * model.attention.kv_width
        attention = output + tokens * projected * self.item / parts["heads"]
        unit = (2 if model.is_gated else 1) * self.item / parts["mlp"]
        dense = output + tokens * model.hidden * unit
        rows = self.slots + tokens * model.shared_experts if self.slots else tokens
        sparse = rows * model.expert_width * unit  # it ends a period, whose result is kept anyway
        places = self.layers // model.moe_every
        feed_forwards = (self.layers - places) * dense + places * sparse
        return self.layers * self.attentions * attention + feed_forwards

    def _tile_padding(self, device: Device) -> float:
        """The rows that dropless routing reserves to fill each expert's last tile."""
        model = self.model
        if model.routing.capacity_factor or not tiles_experts(device.kind, jnp.dtype(model.dtype)):
            return 0
        experts = model.num_experts / self.parts["expert"]
        # Two chunks and two halves of the local slots are each padded.
        pieces = 4 if self.in_rounds and self.slots >= FEWEST_SLOTS * experts else 1
        return pieces * experts * (HOPPER_TILE - 1)

    def _insides(self, layers: int, device: Device) -> float:
        model, parts, tokens, item = self.model, self.parts, self.tokens, self.item
        sublayer = 3 * self.stream / parts["embed"]  # the residual, its norm and the dropout mask
        # The kernels of training get keys and values with a copy for each head of the queries.
        heads = (2 + 2 * parts["length"]) * model.attention.width * item
        if model.switches.qk_norm:  # which keeps its inputs
            heads += (model.attention.width + model.attention.kv_width) * item
        scores = 8 * model.heads * self.length if device.keeps_scores else 0
        attention = sublayer + tokens * (heads + scores) / parts["heads"]
        # Of the hidden width. A gate keeps both inputs, its sigmoid, its value and the product.
        saved = 5 if model.is_gated else 1
        dense = sublayer + saved * tokens * model.hidden * item / parts["mlp"]
        hidden = saved * model.expert_width * item / parts["mlp"]
        sparse = sublayer + tokens * hidden
        if self.slots:
            rows = self.slots + self._tile_padding(device)
            sparse = sublayer + rows * (2 * model.width * item / parts["embed"] + hidden)
            sparse += tokens * (3 * 4 * model.num_experts + model.shared_experts * hidden)
            method = model.routing.dispatch
            if method == "einsum" or (method == "auto" and device.is_tpu):
                sparse += 2 * model.routing.group_size * self.slots * item
        places = layers // model.moe_every
        return layers * self.attentions * attention + (layers - places) * dense + places * sparse


def stack_shares(program: TrainStep) -> list[StackShare]:
    model = program.config.model
    if not model.encoder_layers:
        return [StackShare(program, "decoder", model.decoder_layers, 1)]
    return [
        StackShare(program, "encoder", model.encoder_layers, 1),
        StackShare(program, "decoder", model.decoder_layers, 2),
    ]
