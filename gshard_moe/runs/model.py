"""A model with its vocabulary and weights, as whatever uses a run needs it."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from etils import epath
from flax import nnx
from jax.sharding import Mesh

from gshard_moe.cluster.processes import on_all, on_leader, require_same
from gshard_moe.config import Config, Direction
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import RunError, UserError
from gshard_moe.hardware.memory import require_memory
from gshard_moe.layers.adapters import adapter_outline, merged
from gshard_moe.layers.weights import split_weights, weight_axes
from gshard_moe.models import Model, VocabSizes, abstract_model
from gshard_moe.runs import reduced
from gshard_moe.runs.checkpoints import CheckpointWriter
from gshard_moe.runs.claiming import new_run
from gshard_moe.runs.record import Record
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.sharding.placement import Placement, device_bytes, dotted, shardings
from gshard_moe.storage.paths import PathName


class Removed(UserError):
    """A checkpoint that was listed, and then removed by its trainer."""


class TrainedModel:
    """A run's model, with its `config`, its `vocabulary` and the `weights` of checkpoint `step`."""

    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        directions: Mapping[Direction, int],
        mesh: Mesh | MeshSizes,
        weights: Any = None,
        record: Record | None = None,
    ) -> None:
        self.config = config
        self.vocabulary = vocabulary.with_prompt(config.data.prompt)
        self.directions = directions  # with the number of training pairs of each
        self.weights = weights
        self.steps: Sequence[int] = (0,)  # of the checkpoints whose mean the weights are
        self.precision = "float32"  # of the weights; at any other, they can only be stored
        self.sizes = VocabSizes(*vocabulary.sizes)
        self._mesh, self._record = mesh, record

    @classmethod
    def load(
        cls,
        workdir: PathName,
        step: str | int = "latest",
        mesh: Mesh | MeshSizes = None,
        config: Config | None = None,
        *,
        overrides: Sequence[str] = (),
    ) -> Self:
        """Opens a run folder at the step `latest`, `best` or a number.

        `mesh` and `overrides` are as the flags `--mesh` and `--set`.
        """
        record = workdir if isinstance(workdir, Record) else Record.open(workdir)
        model = cls.of(record, config or record.config_with(overrides, step), mesh)
        model.restore(on_leader(lambda: record.checkpoints.select_one(step)))
        return model

    @classmethod
    def of(cls, record: Record, config: Config, mesh: Mesh | MeshSizes = None) -> Self:
        """A run's model, which has no weights until `restore` is called."""
        return cls(config, record.vocabulary, record.directions, mesh, record=record)

    @property
    def record(self) -> Record:
        assert self._record, "only a stored model has one"
        return self._record

    @property
    def step(self) -> int:
        return self.steps[-1]

    @functools.cached_property
    def placement(self) -> Placement:
        if isinstance(self._mesh, Mesh):
            return Placement(self._mesh, self.config.sharding)
        return Placement.on_devices(self.config.model, self.config.sharding, self._mesh)

    @property
    def mesh(self) -> Mesh:
        return self.placement.mesh

    @functools.cached_property
    def abstract(self) -> Model:
        """The module with shapes for weights. Outside training, `dtype: auto` is float32."""
        model = self.config.model
        model = model.updated(dtype="float32") if model.dtype == "auto" else model
        return abstract_model(model, self.sizes)

    @functools.cached_property
    def graph(self) -> nnx.GraphDef:
        return split_weights(self.abstract)[0]

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the weights, by their names in a checkpoint."""
        weights = jax.tree.leaves_with_path(split_weights(self.abstract)[1])
        return {dotted(path): weight.shape for path, weight in weights}

    def outline(self) -> Any:
        """The shape, type and sharding of each weight. Refuses weights that would not fit."""
        shapes = self.placement.place(split_weights(self.abstract)[1], weight_axes(self.abstract))
        shapes = reduced.stored_shapes(shapes, self.precision)
        size, remedy = device_bytes(shapes), "Use more devices, or a smaller model.num_experts."
        on_all(lambda: require_memory(self.mesh, size, "This model", remedy))
        return shapes

    def module(self) -> Model:
        """The Flax module that holds these weights."""
        return nnx.merge(self.graph, self.weights)

    def restore(self, *steps: int) -> None:
        """Takes the weights of another checkpoint, or the mean of several."""
        flags = self.config.model_dump(include={"decode", "model", "sharding"})
        require_same("flags", [flags, dict(self.mesh.shape)])
        self.weights = None  # two sets may not fit in memory
        self.steps, shapes = steps, self.outline()
        total = self._restored(steps[0], shapes)
        for step in steps[1:]:
            total = jax.tree.map(jax.numpy.add, total, self._restored(step, shapes))
        self.weights = jax.tree.map(lambda w: w / len(steps), total) if steps[1:] else total

    def read(self, name: str) -> np.ndarray:
        """One weight, from the folder to the host, for a model that need not fit in memory."""
        total = self._read(self.steps[0], name)
        for step in self.steps[1:]:
            total = total + self._read(step, name)
        return total / len(self.steps) if self.steps[1:] else total

    def convert(self, source: "TrainedModel", convert: Any) -> None:
        """Takes the weights that the function `convert` makes from those of `source`."""
        self.weights = jax.jit(convert, out_shardings=shardings(self.outline()))(source.weights)

    def write_run(
        self, path: epath.Path, command: str, source: "TrainedModel", precision: str = "float32"
    ) -> None:
        """Writes a new run with these weights as checkpoint 0. The caller holds its lock."""
        origin = {"command": command, "workdir": str(source.record.path), "steps": source.steps}
        contents = self.config, self.vocabulary, self.directions
        with (
            new_run(path, *contents, origin, precision) as checkpoints,
            contextlib.closing(CheckpointWriter(checkpoints, 1)) as writer,
        ):
            writer.save(0, self.vocabulary.digest, precision=precision, weights=self.weights)

    def _read(self, step: int, name: str) -> np.ndarray:
        checkpoints, digest = self.record.checkpoints, self.record.vocabulary.digest
        if not (lora := self.record.lora_at(step)):
            return checkpoints.read_weight(step, digest, name)
        weight = checkpoints.read_weight(0, digest, name)
        stored = checkpoints.info(step).get("checksums")  # none if it is damaged, as reading tells
        if stored and f"{name}.a" not in stored["weights"]:
            return weight
        a, b = (checkpoints.read_weight(step, digest, f"{name}.{part}") for part in "ab")
        weight = np.require(weight, requirements="W")
        for index in np.ndindex(weight.shape[:-2]):  # in place, as all experts may be huge
            weight[index] += a[index] @ (lora.scale * b[index])
        return weight

    def _restored(self, step: int, shapes: Any) -> Any:
        if not (lora := self.record.lora_at(step)):
            return self._stored(step, shapes)
        outline = adapter_outline(shapes, weight_axes(self.abstract), lora)
        adapters = self._stored(step, self.placement.place(*outline))
        frozen = self.record.checkpoints.restore_base(self.vocabulary.digest, shapes)
        merge = functools.partial(merged, scale=lora.scale)
        return jax.jit(merge, out_shardings=shardings(shapes), donate_argnums=0)(frozen, adapters)

    def _stored(self, step: int, shapes: Any) -> Any:
        checkpoints = self.record.checkpoints
        try:
            return checkpoints.restore(step, self.vocabulary.digest, weights=shapes)["weights"]
        except (UserError, RunError):
            if step in on_leader(checkpoints.steps):
                raise
            raise Removed(f"Checkpoint {step} was removed before it could be read.") from None
