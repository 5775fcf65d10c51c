"""The experts that each token of a translation went to."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from gshard_moe.config import Direction
from gshard_moe.data.batching.batches import in_batches
from gshard_moe.data.batching.packing import in_row
from gshard_moe.layers.moe import MoE
from gshard_moe.models.sizes import moe_layer_names
from gshard_moe.routing import Routing
from gshard_moe.routing.router import Losses, Router, Tokens
from gshard_moe.runs.trained import TrainedModel

# The ids of a source and its translation, with their end marks.
Pair = tuple[Sequence[int], Sequence[int]]

_SIDES = ("source", "target")
_BATCH_TOKENS = 4096  # on a device


class _Choices(NamedTuple):
    expert_GSK: jax.Array
    weight_GSK: jax.Array


class _Telling(nnx.Module):
    """A router whose choices take the place of its statistics, which the model hands out."""

    def __init__(self, router: Router) -> None:
        self.router = router

    def __call__(self, tokens: Tokens, capacity: int | None) -> tuple[Routing, Losses]:
        routing, _ = self.router(tokens, capacity)
        choices: Any = _Choices(routing.expert, routing.weight)
        return routing._replace(stats=choices), {}


class RouteTracer:
    """Runs the model over finished translations, which repeats the choices of decoding."""

    def __init__(self, model: TrainedModel) -> None:
        def choices(weights: Any, batch: Mapping[str, jax.Array]) -> Any:
            module = nnx.merge(model.graph, weights)
            layers: list[Any] = [m for _, m in nnx.iter_graph(module) if isinstance(m, MoE)]
            for layer in layers:
                layer.router = _Telling(layer.router)
            return module(batch)[1]

        self._model = model
        self._choices = model.placement.jit(choices)

    def __call__(self, pairs: Sequence[Pair], direction: Direction) -> list[dict[str, Any]]:
        """For each pair and side, the tokens that its stack read, with their experts by layer."""
        by_length = collections.defaultdict(list)
        for i, pair in enumerate(pairs):
            by_length[max(16, 1 << (max(map(len, pair)) - 1).bit_length())].append(i)
        found: dict[int, dict[str, Any]] = {}
        for length, indices in by_length.items():
            traced = self._trace([pairs[i] for i in indices], length, direction)
            found.update(zip(indices, traced, strict=True))
        return [found[i] for i in range(len(pairs))]

    def _trace(self, pairs: list[Pair], length: int, direction: Direction) -> list[dict[str, Any]]:
        """One pair in each row."""
        model = self._model
        rows_R2L = np.zeros((len(pairs), 2, length), np.int32)
        for row_2L, pair in zip(rows_R2L, pairs, strict=True):
            for row_L, ids in zip(row_2L, pair, strict=True):
                row_L[: len(ids)] = in_row(ids)
        rows = min(max(_BATCH_TOKENS // length, 1), len(pairs))
        rows += -rows % model.placement.count("batch")
        traced = []
        routing = model.config.model.routing
        for batch in in_batches({direction: rows_R2L}, rows, model.vocabulary, routing):
            choices = self._choices(model.weights, batch)
            for row in range(rows):
                traced.append({s: self._tokens(s, batch, row, choices.get(s)) for s in _SIDES})
        return traced[: len(pairs)]

    def _tokens(
        self, side: str, batch: Mapping[str, np.ndarray], row: int, choices: _Choices | None
    ) -> list[dict[str, Any]]:
        id_L = batch["source" if side == "source" else "target_input"][row]
        layers = moe_layer_names(self._model.config.model, side)
        tokens = []
        for position in np.flatnonzero(batch[f"{side}_segment"][row]):
            token: dict[str, Any] = {"token": self._model.vocabulary.piece(id_L[position], side)}
            token["experts"], token["weights"] = {}, {}
            for i, layer in enumerate(layers):
                assert choices
                group, place = divmod(row * len(id_L) + position, choices.expert_GSK.shape[2])
                expert_K, weight_K = (x[i, group, place] for x in choices)
                token["experts"][layer] = expert_K[expert_K >= 0].tolist()
                token["weights"][layer] = [round(float(w), 4) for w in weight_K[expert_K >= 0]]
            tokens.append(token)
        return tokens
