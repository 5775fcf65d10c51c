"""Starting a new run with the weights and the vocabulary of another."""

import logging
from typing import Any

import jax
import numpy as np

from gshard_moe.cluster.processes import leader_first, on_leader
from gshard_moe.config import Config
from gshard_moe.errors import UserError
from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.trained import TrainedModel, model_outline
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.sharding.placement import shardings
from gshard_moe.training.inputs import find_texts
from gshard_moe.training.languages import with_languages_of

log = logging.getLogger(__name__)


def start_from(source: RunFolder, config: Config, run: RunFolder, mesh: MeshSizes) -> Config:
    """Writes checkpoint 0 of `run`, unless it has begun. Returns the config to train it with."""
    started = on_leader(run.started)
    if started and run.info().get("origin", {}).get("workdir") != str(source.path):
        raise UserError(
            f"{run.path} holds a run that did not start from {source.path}. Choose a new "
            "--workdir, or resume that run without --init_from."
        )
    vocab = (run if started else source).config().data.vocab
    config = config.updated(data=config.data.updated(vocab=vocab))
    if started:
        return config

    config = with_languages_of(config, source)
    source.require_same_model(config, but=["train.optimizer.name"])
    on_leader(run.check_new)
    corpus = leader_first(lambda: find_texts(config)).corpus
    old = TrainedModel.load(source, mesh=mesh, config=config)
    vocabulary, parent_T = old.vocabulary.extended(corpus)
    graph, shapes = model_outline(config, vocabulary, old.mesh)

    def with_new_tags(weights: Any) -> Any:
        tables = zip(("source_embedding", "embedding"), vocabulary.ends, strict=True)
        for name, end in tables:
            if name in weights:
                row_V = np.concatenate([np.arange(end + 1), end + 1 + np.array(parent_T)])
                row_V = np.pad(row_V, (0, len(shapes[name]["table"]) - len(row_V)))
                weights[name]["table"] = weights[name]["table"][row_V]
        return weights

    weights = jax.jit(with_new_tags, out_shardings=shardings(shapes))(old.weights)
    directions = {**old.directions, **corpus.sizes}
    new = TrainedModel(config, vocabulary, directions, old.mesh, graph, weights)
    new.save_as(run, command="train", workdir=str(source.path), steps=[old.step])
    log.info("Starting from step %d of %s", old.step, source.path)
    return config
