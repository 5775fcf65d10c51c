"""Reading given pairs without decoding: their batches, and their log-probabilities."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gshard_moe.config import Direction
from gshard_moe.data.batching.batches import in_batches
from gshard_moe.data.batching.packing import one_in_each_row
from gshard_moe.layers.weights import split_weights
from gshard_moe.models import abstract_model
from gshard_moe.runs.model import TrainedModel

# The ids of a source and its translation, with their end marks.
Pair = tuple[Sequence[int], Sequence[int]]

SHORTEST_ROW = 16

# On a device.
_BATCH_TOKENS = 2048
_BATCH_LOGITS = 1 << 26

_LONGEST = 1024  # tokens of a side, as attention's memory grows with their square


def float32_graph(model: TrainedModel) -> nnx.GraphDef:
    """Pairs are read as decoding writes them by default, whatever the model was trained in."""
    config = model.config.model.updated(dtype="float32")
    return split_weights(abstract_model(config, model.sizes))[0]


def pair_batches(
    model: TrainedModel,
    pairs: Sequence[Pair],
    direction: Direction,
    tokens: int,
    shortest: int = SHORTEST_ROW,
) -> Iterator[tuple[list[int], dict[str, np.ndarray]]]:
    """Batches of about `tokens` on a device, each with the indices of its rows' pairs.

    Both dimensions are padded to powers of two, as each shape is compiled.
    """
    by_length, vocabulary = collections.defaultdict(list), model.vocabulary
    for i, pair in enumerate(pairs):
        by_length[power_of_two(max(shortest, pair_length(model, pair)))].append(i)
    shards, routing = model.placement.count("batch"), model.config.model.routing
    for length, indices in by_length.items():
        rows = min(max(tokens // length, 1) * shards, power_of_two(len(indices)))
        rows += -rows % shards
        sources, targets = zip(*(pairs[i] for i in indices), strict=True)
        rows_R2L = one_in_each_row(sources, targets, length, vocabulary.is_joined)
        batches = in_batches({direction: rows_R2L}, rows, vocabulary, routing)
        for start, batch in zip(range(0, len(indices), rows), batches, strict=True):
            yield indices[start : start + rows], batch


def pair_length(model: TrainedModel, pair: Pair) -> int:
    return int(model.vocabulary.pair_length(*map(len, pair)))


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


class PairScorer:
    """A pair that takes over `longest` tokens is not read, and scores minus infinity."""

    def __init__(self, model: TrainedModel) -> None:
        graph = float32_graph(model)

        def log_probabilities(weights: Any, batch: Mapping[str, jax.Array]) -> jax.Array:
            module = nnx.merge(graph, weights)
            logits_BLV = module.embedding.logits(module(batch)[0])
            # A mask and not a gather, as the vocabulary may be sharded.
            is_target_BLV = jnp.arange(logits_BLV.shape[-1]) == batch["target"][..., None]
            target_BL = jnp.where(is_target_BLV, logits_BLV, 0).sum(-1)
            return target_BL - jax.nn.logsumexp(logits_BLV, -1)

        self.longest = max(_LONGEST, model.config.data.row_length)
        self._model = model
        self._log_probabilities = model.placement.jit(log_probabilities)
        self._tokens = min(_BATCH_TOKENS, _BATCH_LOGITS // model.vocabulary.target.size)

    def __call__(self, pairs: Sequence[Pair], direction: Direction) -> list[float]:
        """Sums over each target. A language's token that the model is given does not count."""
        model = self._model
        given = len(model.vocabulary.target_prefix(direction.target))
        scores = [-math.inf] * len(pairs)
        places = [i for i, pair in enumerate(pairs) if pair_length(model, pair) <= self.longest]
        readable = [pairs[i] for i in places]
        for indices, batch in pair_batches(model, readable, direction, self._tokens):
            token_BL = self._log_probabilities(model.weights, batch)
            counts_BL = (batch["target_segment"] > 0) & (batch["target_position"] >= given)
            score_B = np.where(counts_BL, token_BL, 0).sum(1, dtype=np.float64)
            for row, i in enumerate(indices):
                scores[places[i]] = float(score_B[row])
        return scores
