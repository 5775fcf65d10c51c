import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe.layers import noise


@jax.jit
def draws(seed, step):
    keys = noise.row_keys(jax.random.fold_in(noise.hash_key(seed), step), jnp.arange(8))
    return jax.vmap(lambda key_B: noise.uniform(key_B, (8, 64, 64)))(noise.split_rows(keys, (2,)))


def test_draws_are_uniform_and_independent_across_seeds_steps_rows_and_uses():
    streams = np.concatenate([draws(*at).reshape(16, -1) for at in [(0, 0), (0, 1), (1, 0)]])
    counts, _ = np.histogram(streams, 16, (0, 1))
    np.testing.assert_allclose(counts, streams.size / 16, rtol=0.03)
    assert np.abs(np.corrcoef(streams) - np.eye(48)).max() < 0.07  # 4.5 standard deviations
    for lag in 1, 64:
        assert abs(np.corrcoef(streams[:, lag:].ravel(), streams[:, :-lag].ravel())[0, 1]) < 0.01


def test_each_matrix_of_a_stack_differs():
    stack = jax.random.uniform(noise.hash_key(0), (3, 4, 32, 32)).reshape(12, -1)
    assert np.abs(np.corrcoef(stack) - np.eye(12)).max() < 0.14


def test_dropout_keeps_the_mean():
    y = noise.dropout(jnp.ones((4, 10_000)), 0.25, noise.row_keys(noise.hash_key(0), jnp.arange(4)))
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert y.mean() == pytest.approx(1, abs=0.015)
