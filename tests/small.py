"""A small model and random batches for it."""

import jax
import numpy as np
from flax import nnx

from gshard_moe.config import load_config
from gshard_moe.data.batching.batches import to_batch
from gshard_moe.data.batching.packing import pack
from gshard_moe.layers.noise import hash_key
from gshard_moe.models import VocabSizes, build_model

VOCAB = VocabSizes(50)
END, START = 48, 49


def config(*overrides):
    """No two sizes are alike, so that a tensor in compiled code can be told by its shape."""
    sizes = ["model.width=12", "model.hidden=20", "data.row_length=16", "data.batch_rows=32"]
    return load_config("tiny", [*sizes, "model.routing.group_size=32", *overrides])


def model(*overrides):
    return nnx.jit(lambda: build_model(config(*overrides).model, VOCAB, nnx.Rngs(hash_key(0))))()


def sentences(count, seed):
    rng = np.random.default_rng(seed)
    return [[*rng.integers(END, size=rng.integers(1, 9)), END] for _ in range(count)]


def batch_of(rows_B2L):
    return to_batch(rows_B2L, np.full(len(rows_B2L), START), (END, END))


def batch(rows=32):
    return batch_of(pack(sentences(4 * rows, 0), sentences(4 * rows, 1), 16)[-rows:])


def assert_trees_close(found, expected, tolerance=1e-5):
    def check(path, a, b):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=str(path))

    jax.tree.map_with_path(check, found, expected)
