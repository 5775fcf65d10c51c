"""The first embeddings of the tokens that fine-tuning adds.

Letters in names: V the vocabulary, N new rows, P old rows that they are drawn from, M the width.
"""

from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gshard_moe.data.tokenizers.growth import Drawn, Rows


def with_rows(table: jax.Array, size: int, changes: Iterable[Rows]) -> jax.Array:
    """A table or a bias with `size` rows. A change may build on those before it."""
    table = jnp.pad(table, [(0, size - len(table))] + [(0, 0)] * (table.ndim - 1))
    for rows in changes:
        if isinstance(rows, Drawn):
            table = table.at[np.array(rows.ids)].set(_drawn(table[np.array(rows.like)], rows.ids))
        elif rows:
            table = table.at[np.array(list(rows))].set(_means(table, rows))
    return table


def _means(table: jax.Array, origins: Mapping[int, Sequence[int]]) -> jax.Array:
    count_N = np.array([len(own) for own in origins.values()])
    parts = table[np.concatenate(list(origins.values()))]
    sums = jax.ops.segment_sum(parts, np.repeat(np.arange(len(count_N)), count_N), len(count_N))
    return (sums.T / count_N).T


def _drawn(old_PM: jax.Array, ids: Sequence[int]) -> jax.Array:
    """With the mean and the covariance of the old rows, which the model knows how to copy.

    They must start far apart: T5's entries are near 20, and a step moves one by the learning rate.
    """
    mean_M = old_PM.mean(0)
    if old_PM.ndim == 1:  # a bias, in which noise would only favour some of them
        return mean_M
    # Seeded by the id, so that a token is the same mixture in the input and the output table.
    weight_NP = np.stack([np.random.default_rng(i).standard_normal(len(old_PM)) for i in ids])
    weight_NP /= np.linalg.norm(weight_NP, axis=1, keepdims=True)
    return mean_M + jnp.matmul(weight_NP.astype(np.float32), old_PM - mean_M, precision="highest")
