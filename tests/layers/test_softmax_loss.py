import jax
import numpy as np
import optax
import pytest

from gshard_moe.layers.softmax_loss import cross_entropy_sum
from tests.small import assert_trees_close


@pytest.mark.parametrize(("rows", "vocab"), [(2, 50), (32, 3001)])
def test_equals_optax_in_value_and_gradients(rows, vocab):
    rng = np.random.default_rng(0)
    x, table = (rng.normal(size=s).astype(np.float32) for s in [(rows, 48, 8), (vocab + 7, 8)])
    target, real = rng.integers(vocab, size=(rows, 48)), rng.random((rows, 48)) < 0.8

    def ours(x, table):
        return cross_entropy_sum(x, table, target, real, vocab, 0.1) / real.sum()

    def plain(x, table):
        wanted = optax.smooth_labels(jax.nn.one_hot(target, vocab), 0.1)
        return optax.softmax_cross_entropy(x @ table[:vocab].T, wanted).mean(where=real)

    assert_trees_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(x, table) for f in (ours, plain)))


def test_never_holds_all_logits():
    x, table = np.zeros((64, 128, 8), np.float32), np.zeros((32_000, 8), np.float32)
    target = np.zeros((64, 128), np.int32)
    loss = jax.grad(lambda x, table: cross_entropy_sum(x, table, target, target == 0, 32_000, 0))
    used = jax.jit(loss).lower(x, table).compile().memory_analysis().temp_size_in_bytes
    assert used < target.size * 32_000 * 4 / 8
