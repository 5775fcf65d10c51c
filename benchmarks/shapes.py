"""The benchmarks' shapes, and our real training step on them."""

import itertools

import jax
import numpy as np

from gshard_moe.config import Config, load_config
from gshard_moe.data.batches import to_batch
from gshard_moe.models import VocabSizes
from gshard_moe.sharding import make_mesh
from gshard_moe.training.step import TrainStep

SHAPES = {
    "small": ["model={width: 128, hidden: 512}", "data.vocab.size=4000"],
    "medium": ["model={width: 512, hidden: 2048}", "data.vocab.size=8000"],
}
COMMON = [
    "model={heads: 4, encoder_layers: 2, decoder_layers: 2, num_experts: 8, dropout: 0.1}",
    # The peer's "random" skips far more second choices than ours, so all get two experts a token.
    "model.routing={group_size: 2048, capacity_factor: 1.0, second_expert: all}",
    "data={row_length: 64, batch_rows: 32}",
    "train.optimizer={name: adamw, learning_rate: 0.0001, weight_decay: 0.01, clip_norm: 1.0}",
]


def shape(name: str, *overrides: str) -> Config:
    return load_config("tiny", [*COMMON, *SHAPES[name], *overrides])


def random_rows(config: Config) -> np.ndarray:
    """[B,2,L]: one full-length pair in each row."""
    data = config.data
    rows = np.random.default_rng(0).integers(
        3, data.vocab.size - 1, (data.batch_rows, 2, data.row_length)
    )
    rows[..., -1] = data.vocab.size - 1
    return rows


class OurStep:
    def __init__(self, config: Config) -> None:
        size = config.data.vocab.size
        self.program = TrainStep(config, VocabSizes(size), make_mesh(devices=jax.devices()[:1]))
        self.update, self._state = self.program.compile(), self.program.initial_state()
        rows = random_rows(config)
        batch = to_batch(rows, np.zeros(len(rows)), (size - 1, size - 1))
        where = self.program.batch_shape
        self._batch = {
            k: jax.device_put(v.reshape(where.shape), where.sharding) for k, v in batch.items()
        }
        self._steps = itertools.count(1)

    def __call__(self) -> None:
        self._state, metrics = self.update(self._state, self._batch, np.int32(next(self._steps)))
        jax.block_until_ready(self._state)
        assert metrics["finite"]
