"""Looking into run folders, in this process."""

import jax
import numpy as np
from flax import nnx

from gshard_moe.cli import main
from gshard_moe.data.batching.batches import TrainingRows
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.runs.model import TrainedModel
from gshard_moe.sharding.placement import dotted


def call(*arguments):
    """A command, without the seconds that a new process takes."""
    main([str(argument) for argument in arguments])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def by_name(tree):
    return {dotted(path): np.array(x) for path, x in jax.tree.leaves_with_path(tree)}


def weights(folder, step="latest"):
    return by_name(TrainedModel.load(folder, step).weights)


def log_probabilities(folder):
    """Of every next token, at the real positions of some training rows."""
    stored = TrainedModel.load(folder)
    data = stored.config.data
    batch = TrainingRows(data, training_corpus(data), stored.vocabulary, 0).load(np.arange(16))

    @jax.jit
    def logits(weights):
        model = nnx.merge(stored.graph, weights)
        return jax.nn.log_softmax(model.embedding.logits(model(batch)[0]))

    found = np.array(logits(jax.device_get(stored.weights)))
    return found[batch["target_segment"] > 0][:, : stored.vocabulary.target.size]
