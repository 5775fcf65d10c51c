"""How probable a model finds held-out text: the dev loss, and perplexity."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from gshard_moe.config import Direction
from gshard_moe.data.batching.batches import Batch, in_batches
from gshard_moe.data.batching.packing import pack, pack_for
from gshard_moe.data.tokenizers.protocol import Ragged
from gshard_moe.runs.model import TrainedModel

Lines = Mapping[Direction, Sequence[Sequence[str]]]

_MOST_ROWS = 16  # on a device


class Likelihood:
    def __init__(self, model: TrainedModel) -> None:
        def nats(weights: Any, batch: Mapping[str, jax.Array]) -> jax.Array:
            module, real_BL = nnx.merge(model.graph, weights), batch["target_segment"] > 0
            return module.embedding.cross_entropy(module(batch)[0], batch["target"], real_BL, 0)

        self._model, self._nats = model, model.placement.jit(nats)

    def total(self, lines: Lines) -> tuple[float, int]:
        """The summed cross-entropy of the targets, and their tokens, end marks included."""
        return self._sums(held_out_batches(self._model, lines))

    def by_direction(self, lines: Lines) -> dict[Direction, tuple[float, int]]:
        """The `total` of each, from batches of one shape."""
        model = self._model
        packed, rows = _packed(model, lines)
        usual = math.ceil(sum(map(len, packed.values())) / len(packed))
        unit = model.placement.count("batch")
        rows = min(rows, usual + -usual % unit)
        return {
            d: self._sums(in_batches({d: own}, rows, model.vocabulary, model.config.model.routing))
            for d, own in packed.items()
        }

    def _sums(self, batches: Sequence[Batch]) -> tuple[float, int]:
        return (
            sum(float(self._nats(self._model.weights, batch)) for batch in batches),
            sum(int(np.count_nonzero(batch["target_segment"])) for batch in batches),
        )

    def perplexities(self, lines: Lines) -> dict[str, Any]:
        """A language model's scores. Only bits per byte can be compared between vocabularies."""

        def figures(nats: float, tokens: int, size: int) -> dict[str, Any]:
            return {
                "loss": nats / tokens,
                "perplexity": math.exp(min(nats / tokens, 700)),
                "bits_per_byte": nats / math.log(2) / size,
                "tokens": tokens,
            }

        def size(direction: Direction) -> int:
            texts = self._model.vocabulary.normalized([line[1] for line in lines[direction]])
            return sum(len(text.encode()) + 1 for text in texts)

        sums = {str(d): (*own, size(d)) for d, own in self.by_direction(lines).items()}
        languages = {name: figures(*own) for name, own in sums.items()}
        return figures(*map(sum, zip(*sums.values(), strict=True))) | {"languages": languages}


def held_out_batches(model: TrainedModel, lines: Lines, cut: bool = False) -> list[Batch]:
    """Batches with the rows of training. A longer pair is `cut`, or else lengthens all rows."""
    packed, rows = _packed(model, lines, cut)
    return in_batches(packed, rows, model.vocabulary, model.config.model.routing)


def _packed(
    model: TrainedModel, lines: Lines, cut: bool = False
) -> tuple[dict[Direction, np.ndarray], int]:
    """Each direction's rows, and how many of them a batch may hold."""
    config, vocabulary = model.config, model.vocabulary
    length, unit = config.data.row_length, model.placement.count("batch")
    rows = min(_MOST_ROWS, math.ceil(config.data.batch_rows / config.train.microbatches / unit))
    encoded = {
        d: vocabulary.encode(d, [line[0] for line in own], [line[1] for line in own], length)
        for d, own in lines.items()
    }
    lengths = (vocabulary.pair_length(s.length_N, t.length_N) for s, t in encoded.values())
    longest = int(max(length_N.max() for length_N in lengths))
    if longest > length and not cut:  # fewer rows, so that attention needs no more memory
        rows, length = max(rows * length**2 // longest**2, 1), longest

    def fitted(ids: list[int], most: int) -> list[int]:
        return [*ids[:-1][: most - 1], *ids[-1:]]

    def rows_of(sources: Ragged, targets: Ragged) -> np.ndarray:
        if not vocabulary.is_joined:
            left, right = ([fitted(ids, length) for ids in side] for side in (sources, targets))
            return pack(left, right, length)
        pairs = zip(sources, targets, strict=True)
        prompts = [fitted(p, max(length + 1 - len(t), length // 2)) for p, t in pairs]
        rests = [fitted(t, length + 1 - len(p)) for p, t in zip(prompts, targets, strict=True)]
        return pack_for(vocabulary, prompts, rests, length)

    return {d: rows_of(*sides) for d, sides in encoded.items()}, rows * unit
