"""Dev loss and BLEU during training."""

from typing import Any

import jax
import numpy as np
from flax import nnx

from gshard_moe.data.batches import Batch, in_batches
from gshard_moe.data.packing import pack
from gshard_moe.data.vocabulary import Vocabulary
from gshard_moe.decoding import Translator
from gshard_moe.decoding.trained import TrainedModel
from gshard_moe.evaluation.held_out import HeldOut, mean_bleu
from gshard_moe.sharding.layout import put_rows, shard_count
from gshard_moe.training.loss import loss_sums
from gshard_moe.training.step import Arrays, TrainStep


class Validation:
    def __init__(self, dev: HeldOut, model: TrainedModel, program: TrainStep) -> None:
        self._dev, self._mesh, self._translator = dev, model.mesh, Translator(model)
        _, rows, length = program.batch_shape.shape
        unit = shard_count("batch", self._mesh)
        self._batches = _batches(dev, model.vocabulary, rows, length, unit)

        def summed_loss(weights: Any, batch: Arrays) -> jax.Array:
            return loss_sums(nnx.merge(program.graph, weights), batch, None, 0).cross_entropy

        self._summed_loss = jax.jit(summed_loss)

    def loss(self, weights: Any) -> float:
        """Cross-entropy per target token, without smoothing."""
        total = 0.0
        for batch in self._batches:
            rows = put_rows(batch, self._mesh)
            with jax.set_mesh(self._mesh):
                total += float(self._summed_loss(weights, rows))
        return total / sum(int(np.count_nonzero(b["target_segment"])) for b in self._batches)

    def __call__(self, weights: Any) -> dict[str, float]:
        self._translator.model.weights = weights
        scores = self._dev.score(self._dev.translate(self._translator))
        return {
            "dev_loss": self.loss(weights),
            "dev_bleu": mean_bleu(scores),
            **{f"dev_bleu/{d}": score.bleu for d, score in scores.items()},
        }


def _batches(
    dev: HeldOut, vocabulary: Vocabulary, rows: int, length: int, unit: int
) -> list[Batch]:
    """All of the dev set, in rows that are as long as in training, or longer if they must be."""
    encoded = [
        (
            vocabulary.start(direction.target),
            vocabulary.encode_source([line[0] for line in lines], direction.target),
            vocabulary.encode_target([line[1] for line in lines]),
        )
        for direction, lines in dev.lines.items()
    ]
    longest = max(len(ids) for _, sources, targets in encoded for ids in sources + targets)
    if longest > length:  # fewer rows, so that attention needs no more memory than in training
        rows, length = max(rows * length**2 // longest**2 // unit, 1) * unit, longest
    packed = [(start, pack(sources, targets, length)) for start, sources, targets in encoded]
    return in_batches(packed, rows, vocabulary.ends)
