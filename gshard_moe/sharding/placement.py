"""A mesh with a layout: where a model's weights and batches lie, seen from outside the model."""

import collections
import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gshard_moe.config import ModelConfig, ShardingConfig
from gshard_moe.config.layouts import LAYOUTS, TENSORS
from gshard_moe.sharding.annotations import keep_even, part_count
from gshard_moe.sharding.layout import Axes, partition_spec, use_layout
from gshard_moe.sharding.mesh import MeshSizes, make_mesh, target_platform

log = logging.getLogger(__name__)

# With more hidden units than tokens, a GPU sends more for its weights than for its activations.
_USUAL_GPU_TOKENS = 2048


def divisors(model: ModelConfig) -> dict[str, int]:
    """For each mesh axis but `data`, the number that its size should divide."""
    stacks = (model.encoder_layers, model.decoder_layers)
    # A stage takes whole periods of layers. A stack shorter than a period has single layers.
    periods = [layers // model.moe_every or layers for layers in stacks]
    return {
        "stage": math.gcd(*periods),
        "sequence": 8,  # rows are a multiple of that, as a rule
        "expert": model.num_experts,
        "model": math.gcd(model.attention.kv_heads, model.width, model.hidden, model.expert_width),
    }


def default_spread(model: ModelConfig, layout: ShardingConfig, host_gpus: int) -> dict[str, int]:
    """The axes that take devices by default, each with the number that its size should divide.

    `sequence` and `model` send whole activations in every layer, so they stay within a host. But
    `model` leaves it for a model so wide that splitting its weights further saves more traffic.
    """
    numbers = divisors(model)
    if host_gpus > 1:
        hosts = max(model.hidden // (host_gpus * _USUAL_GPU_TOKENS), 1)
        numbers["model"] = math.gcd(numbers["model"], hosts * host_gpus)
        numbers["sequence"] = math.gcd(numbers["sequence"], host_gpus)
    return {axis: numbers[axis] for axis in LAYOUTS[layout.layout].spreads}


def _host_gpus() -> int:
    """How many GPUs share fast links, whichever processes hold them. To XLA that is a partition."""
    hosts = [getattr(d, "partition_index", 0) for d in jax.devices() if d.platform == "gpu"]
    return math.gcd(*collections.Counter(hosts).values())


class Placement(NamedTuple):
    mesh: Mesh
    layout: ShardingConfig

    @classmethod
    def on_devices(cls, model: ModelConfig, layout: ShardingConfig, sizes: MeshSizes) -> Self:
        spread = default_spread(model, layout, _host_gpus())
        placement = cls(make_mesh(sizes, num_experts=model.num_experts, spread=spread), layout)
        for text in placement.warnings():
            log.warning("%s", text)
        return placement

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def warnings(self) -> Iterator[str]:
        """Warnings about where the mesh and the layout do not suit each other."""
        layout, sizes = self.layout, self.mesh.shape
        unused = [axis for axis, size in sizes.items() if size > 1 and axis not in layout.mesh_axes]
        for axis in unused:
            yield (
                f"No rule of the layout '{layout.layout}' uses the mesh axis '{axis}', so its "
                "devices repeat each other's work. Change --mesh or sharding.layout."
            )
        # Every layout has `data` and `expert`, whether or not the mesh has them.
        for axis in sorted(layout.own_axes - {"data", "expert"}):
            if self.mesh.size > 1 and sizes.get(axis, 1) == 1:
                yield f"The layout's rules for '{axis}' do nothing, as the mesh has {axis}=1."

    def count(self, name: str, part: str | None = None) -> int:
        """The number of parts into which a logical axis is cut."""
        [axes] = partition_spec([name], self.mesh, self.layout.rules_of(part))
        return part_count(axes, self.mesh)

    def microbatches(self, part: str) -> int:
        """The number of the pipeline's microbatches, or 1 without a pipeline."""
        stages = self.count("layer", part)
        if stages == 1:
            return 1
        return self.layout.pipeline_microbatches or stages

    def row_unit(self, group_rows: int) -> int:
        """A multiple of this many rows gives each device whole groups, in every microbatch."""
        units = []
        for part in TENSORS:
            microbatches = self.microbatches(part)
            units.append(microbatches * self.count("batch", part))
            units.append(microbatches * self.count("group", part) * group_rows)
        return math.lcm(*units)

    def sharding(self, axes: Axes, shape: Sequence[int], part: str | None = None) -> NamedSharding:
        """Where a stored array lies. A dimension that does not divide evenly stays whole."""
        spec = partition_spec(axes, self.mesh, self.layout.rules_of(part))
        return NamedSharding(self.mesh, keep_even(spec, shape, self.mesh))

    def place(self, shapes: Mapping[str, Any], axes: Mapping[str, Any]) -> dict[str, Any]:
        """Gives a model's tree of `ShapeDtypeStruct` the shardings of its logical axes."""

        def placed(path: Any, x: Any, names: Axes) -> jax.ShapeDtypeStruct:
            sharding = self.sharding(names, x.shape, _part(path))
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        return jax.tree.map_with_path(placed, shapes, axes)

    def uneven(self, placed: Mapping[str, Any], axes: Mapping[str, Any]) -> list[str]:
        """The names of the arrays in `place`'s result that it could not split as the rules ask."""

        def name(path: Any, x: Any, names: Axes) -> str | None:
            wanted = partition_spec(names, self.mesh, self.layout.rules_of(_part(path)))
            return None if wanted == x.sharding.spec else dotted(path)

        return jax.tree.leaves(jax.tree.map_with_path(name, placed, axes))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Programs that are traced inside it follow this mesh and layout, and are exact.

        An accelerator would round the float32 operands of a product, to TF32 or bfloat16. That
        magnifies the last bit, which depends on the shape of the batch.
        """
        with jax.set_mesh(self.mesh), use_layout(self.layout), contextlib.ExitStack() as stack:
            if target_platform() != "cpu":
                stack.enter_context(jax.default_matmul_precision("highest"))
            yield

    def jit(self, function: Callable[..., Any], *static: str) -> Callable[..., Any]:
        """Compiles a function of weights and rows. Each process has all rows and results."""
        jitted = jax.jit(function, static_argnames=static, out_shardings=self.replicated)

        def put(x: np.ndarray) -> jax.Array:
            sharding = self.sharding(["batch"], x.shape)
            return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

        def call(weights: Any, *rows: Any, **options: Any) -> Any:
            placed = jax.tree.map(put, rows)
            with self.active():
                return jax.device_get(jitted(weights, *placed, **options))

        return call


def shardings(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, arrays)


def device_bytes(tree: Any) -> int:
    shapes = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in shapes)


def dotted(path: Any) -> str:
    """The name of an array in a tree, as checkpoints and `plan` give it."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _part(path: Any) -> str:
    """The encoder, the decoder or the embeddings: whose rules a weight follows."""
    name = path[0].key
    return name if name in TENSORS else "embeddings"
