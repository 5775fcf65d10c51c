"""Where each of a public checkpoint's tensors lies in our stacked weights."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gshard_moe.config import ModelConfig
from gshard_moe.convert.families.family import Names
from gshard_moe.models import VocabSizes

Shapes = Mapping[str, tuple[int, ...]]

_IN_LAYER = re.compile(r"(encoder|decoder)\.repeats\.(\d+)\.blocks\.(\d+)\.(.+)")


class Link(NamedTuple):
    """Their tensor is `ours[place]`: transposed if it is a layer's matrix, and without padding."""

    ours: str
    place: tuple[int, ...]
    theirs: str
    shape: tuple[int, ...]  # of theirs
    scale: float = 1.0  # ours over theirs

    def to_ours(self, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """`shape` is that of our whole weight."""
        if self.place:
            return tensor.T * np.float32(self.scale)
        tensor = tensor.reshape(-1, *shape[1:])
        return np.pad(tensor, [(0, shape[0] - len(tensor))] + [(0, 0)] * (tensor.ndim - 1))

    def to_theirs(self, weight: np.ndarray) -> np.ndarray:
        if self.place:
            return np.ascontiguousarray(weight[self.place].T / np.float32(self.scale))
        rows = self.shape[-weight.ndim]
        return weight[:rows].reshape(self.shape)


def links(names: Names, model: ModelConfig, sizes: VocabSizes, shapes: Shapes) -> Iterator[Link]:
    """The links of all our weights, one weight after the other."""
    for ours, shape in shapes.items():
        part, _, key = ours.partition(".")
        if _IN_LAYER.fullmatch(ours):
            yield from _in_layers(names, model, ours, shapes)
        elif part in ("encoder", "decoder"):
            yield Link(ours, (), names.whole[key].format(stack=part), shape)
        else:
            rows = sizes.source if part == "source_embedding" else sizes.target or sizes.source
            yield Link(
                ours, (), names.whole[ours], (1, rows) if key == "bias" else (rows, shape[1])
            )


def layer_numbers(model: ModelConfig, ours: str, count: int) -> tuple[str, range, str]:
    """A stacked weight's stack, the layers that it holds, and its name within one layer."""
    match = _IN_LAYER.fullmatch(ours)
    assert match
    stack, repeat, block, key = match[1], int(match[2]), int(match[3]), match[4]
    layers = getattr(model, f"{stack}_layers")
    if repeat == 0 and layers >= model.moe_every:
        return stack, range(block, count * model.moe_every, model.moe_every), key
    return stack, range(layers - count, layers), key  # those after the last whole period


def _in_layers(names: Names, model: ModelConfig, ours: str, shapes: Shapes) -> Iterator[Link]:
    count, *shape = shapes[ours]
    stack, layers, key = layer_numbers(model, ours, count)
    module, _, leaf = ours.rpartition(".")
    is_expert = f"{module}.wg" in shapes and leaf != "wg"
    name = names.layer + names.in_layer[f"expert.{leaf}" if is_expert else key]
    scale = names.expert_output_scale if leaf in ("wo", "bo") else 1.0
    for i, layer in enumerate(layers):
        fields = {"stack": stack, "layer": layer, "last": 1 if stack == "encoder" else 2}
        if not is_expert:
            yield Link(ours, (i,), name.format(**fields), tuple(shape[::-1]))
            continue
        for e in range(shape[0]):
            yield Link(ours, (i, e), name.format(**fields, expert=e), tuple(shape[:0:-1]), scale)
