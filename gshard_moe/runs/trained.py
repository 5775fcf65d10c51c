"""A model with its vocabulary and weights, as whatever uses a run needs it."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

import jax
from jax.sharding import Mesh

from gshard_moe.cluster.processes import on_leader, require_same
from gshard_moe.config import Config, Direction
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import UserError
from gshard_moe.kernels.choice import with_dtype
from gshard_moe.layers.weights import split_weights, weight_axes
from gshard_moe.models import VocabSizes, abstract_model
from gshard_moe.runs.checkpoints import Checkpoints, CheckpointWriter
from gshard_moe.runs.files import reporting_write_errors
from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.lock import exclusive
from gshard_moe.sharding.placement import Placement


class TrainedModel:
    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        directions: Mapping[Direction, int],
        mesh: Mesh,
    ) -> None:
        """One whose `weights` are still to be set. `directions` has their training pairs."""
        config = config.updated(model=with_dtype(config.model))
        self.config, self.vocabulary, self.directions = config, vocabulary, directions
        self.mesh, self.placement = mesh, Placement(mesh, config.sharding)
        abstract = abstract_model(config.model, VocabSizes(*vocabulary.sizes))
        self.graph, shapes = split_weights(abstract)
        self.shapes = self.placement.place(shapes, weight_axes(abstract))
        self.shardings = jax.tree.map(lambda x: x.sharding, self.shapes)
        self.weights: Any = None
        self.step: int | None = None

    @classmethod
    def load(
        cls,
        run: RunFolder,
        step: str | int = "latest",
        mesh: Mesh | Mapping[str, int] | str | None = None,
        config: Config | None = None,
    ) -> Self:
        config = config or run.config()
        if not isinstance(mesh, Mesh):
            mesh = Placement.on_devices(config.model, config.sharding, mesh).mesh
        flags = config.model_dump(include={"decode", "model", "sharding"})
        require_same("flags", [flags, dict(mesh.shape)])
        if step == "all":
            raise UserError("Name one step: latest, best or a number.")
        [number] = on_leader(lambda: Checkpoints(run.checkpoints).select(step))
        model = cls(config, Vocabulary.load(run.path), run.directions(), mesh)
        model.restore(run, number)
        return model

    def restore(self, run: RunFolder, step: int) -> None:
        """Takes the weights of another step, for which compiled programs still serve."""
        if step != self.step:
            self.weights = self.step = None
            checkpoints, digest = Checkpoints(run.checkpoints), self.vocabulary.digest
            self.weights = checkpoints.restore(step, digest, weights=self.shapes)["weights"]
            self.step = step

    def save_as(self, run: RunFolder, **origin: Any) -> None:
        """Writes a new run folder, with these weights as checkpoint 0."""
        with reporting_write_errors(run.path), exclusive(run.path):
            on_leader(lambda: run.record_origin(origin))
            with contextlib.closing(CheckpointWriter(run.checkpoints, 1)) as writer:
                writer.save(0, self.vocabulary.digest, weights=self.weights)
            files = self.vocabulary.files()
            on_leader(lambda: run.record_start(self.config, files, self.directions))
