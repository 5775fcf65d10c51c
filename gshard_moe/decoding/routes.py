"""The experts that each token of a translation went to."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from gshard_moe.config import Direction
from gshard_moe.decoding.scoring import Pair, float32_graph, pair_batches
from gshard_moe.layers.moe import MoE
from gshard_moe.models.sizes import moe_layer_names
from gshard_moe.routing import Routing
from gshard_moe.routing.router import Losses, Router, Tokens
from gshard_moe.runs.model import TrainedModel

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

    def shared_weight(self, tokens: Tokens) -> jax.Array | None:
        return self.router.shared_weight(tokens)


class RouteTracer:
    """Runs the model over finished translations, which repeats the choices of float32 decoding."""

    def __init__(self, model: TrainedModel, has_one_shape: bool = False) -> None:
        """With one shape it is slower, but compiles once for all pairs that fit a row."""
        graph = float32_graph(model)

        def choices(weights: Any, batch: Mapping[str, jax.Array]) -> Any:
            module = nnx.merge(graph, weights)
            layers: list[Any] = [m for _, m in nnx.iter_graph(module) if isinstance(m, MoE)]
            for layer in layers:
                layer.router = _Telling(layer.router)
            return module(batch)[1]

        self._model = model
        self._sizes = (1, model.config.data.row_length) if has_one_shape else (_BATCH_TOKENS,)
        self._choices = model.placement.jit(choices)

    def __call__(self, pairs: Sequence[Pair], direction: Direction) -> list[dict[str, Any]]:
        """For each pair and side, the tokens that its stack read, with their experts by layer."""
        found: dict[int, dict[str, Any]] = {}
        for indices, batch in pair_batches(self._model, pairs, direction, *self._sizes):
            choices = self._choices(self._model.weights, batch)
            if self._model.vocabulary.is_joined:  # the decoder reads both sides
                choices["source"] = choices["target"]
            for row, i in enumerate(indices):
                found[i] = {s: self._tokens(s, batch, row, choices.get(s)) for s in _SIDES}
        return [found[i] for i in range(len(pairs))]

    def _tokens(
        self, side: str, batch: Mapping[str, np.ndarray], row: int, choices: _Choices | None
    ) -> list[dict[str, Any]]:
        stack = "target" if self._model.vocabulary.is_joined else side
        id_L = batch["source" if stack == "source" else "target_input"][row]
        layers = moe_layer_names(self._model.config.model, stack)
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
