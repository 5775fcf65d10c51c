"""A small model and random batches for it."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gshard_moe.config import load_config
from gshard_moe.data.batching.batches import to_batch
from gshard_moe.data.batching.packing import pack
from gshard_moe.kernels.cache import View
from gshard_moe.layers.cached_stack import CachedStack
from gshard_moe.layers.noise import hash_key
from gshard_moe.models import Seq2Seq, VocabSizes, build_model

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


def decoded(model, batch, steps):
    """The logits of the first `steps` targets of each row, one position at a time.

    Each row hops between two beams, and the other one holds junk.
    """
    decoder, (B, L) = CachedStack(model.decoder), batch["source"].shape
    has_encoder = isinstance(model, Seq2Seq)
    real_BL, caches = None, decoder.empty_cache(B, 2 * steps, L * has_encoder, jnp.float32)
    if has_encoder:
        real_BL, (slot_BL, position_BL) = batch["source_segment"] > 0, jnp.indices((B, L))
        memory_BLM, _ = model.encode_rows(batch["source"], real_BL, position_BL)
        caches = decoder.remember(caches, memory_BLM, slot_BL, position_BL)

    def advance(caches, t):
        token_B1 = jnp.asarray(batch["target_input"])[:, t, None]
        token_BK = jnp.where(jnp.arange(2) == t % 2, token_B1, 3)
        ancestor_T = jnp.where(jnp.arange(steps) <= t, jnp.arange(steps) % 2, -1)
        ancestor_BKT = jnp.broadcast_to(ancestor_T, (B, 2, steps))
        view = View(ancestor_BKT, jnp.ones((B, 2), bool), jnp.full(B, t), t)
        x_BKM = model.embedding.add(token_BK, model.embedding.first_positions(steps)[t])
        y_BKM, caches = decoder(x_BKM, caches, view, real_BL, None)
        return caches, model.embedding.logits(y_BKM)[:, t % 2]

    return jax.lax.scan(advance, caches, jnp.arange(steps))[1].swapaxes(0, 1)
