"""The benchmarks' shapes, and random inputs for them."""

import numpy as np

from gshard_moe.config import Config, load_config
from gshard_moe.models import VocabSizes

SHAPES = {
    "small": ["model={width: 128, hidden: 512}", "data.vocab.size=4000"],
    "medium": ["model={width: 512, hidden: 2048}", "data.vocab.size=8000"],
    "fine_grained": [
        "model={width: 128, hidden: 512, num_experts: 128, expert_hidden: 64}",
        "model.routing={top_k: 8, capacity_factor: null}",
        "data={batch_rows: 128, vocab: {size: 4000}}",
        "train.optimizer.name=muon",
    ],
    "gpu": [
        "model={width: 1024, hidden: 4096, heads: 16, dtype: bfloat16, fused_attention: null}",
        "data={row_length: 256, batch_rows: 128, vocab: {size: 32000}}",
    ],
    # Stands in for "gpu" where only the scripts are tried.
    "trial": [
        "model={width: 128, hidden: 256, dtype: bfloat16, routing: {group_size: 128}}",
        "data={row_length: 64, batch_rows: 4, vocab: {size: 512}}",
    ],
}
COMMON = [
    "model={heads: 4, encoder_layers: 2, decoder_layers: 2, num_experts: 8}",
    "model={dropout: 0.1, dtype: float32}",
    # The peer's "random" skips far more second choices than ours, so all get two experts a token.
    "model.routing={group_size: 2048, capacity_factor: 1.0, second_expert: all}",
    "data={row_length: 64, batch_rows: 32}",
    "train.optimizer={name: adamw, learning_rate: 0.0001, weight_decay: 0.01, clip_norm: 1.0}",
]
DROPLESS = "model.routing.capacity_factor=null"
# A new router follows what all tokens share, and drops a third of its choices or more, which then
# cost nothing. With input embeddings this large, it spreads tokens as a trained one does.
EMBEDDING_SIZE = 16


def shape(name: str, *overrides: str) -> Config:
    return load_config("tiny", [*COMMON, *SHAPES[name], *overrides])


def vocab_sizes(config: Config) -> VocabSizes:
    """The largest that the config allows."""
    return VocabSizes(config.data.vocab.size, config.data.vocab.target_size)


def end_marks(config: Config) -> tuple[int, int]:
    """The last piece of each side's vocabulary."""
    source, target = vocab_sizes(config)
    return source - 1, (target or source) - 1


def random_rows(config: Config) -> np.ndarray:
    """[B,2,L]: one full-length pair in each row."""
    end_2 = np.array(end_marks(config))
    size = config.data.batch_rows, 2, config.data.row_length
    rows_B2L = np.random.default_rng(0).integers(3, end_2[:, None], size)
    rows_B2L[..., -1] = end_2
    return rows_B2L


def random_activations(config: Config) -> np.ndarray:
    """[B,L,M]: one side of a batch, as a layer sees it."""
    size = config.data.batch_rows, config.data.row_length, config.model.width
    return np.random.default_rng(0).standard_normal(size, np.float32)
