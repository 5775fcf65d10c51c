import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe.decoding.beam_search import Candidates, advance, length_penalty, start

END, LONGEST = 2, 4
# For each sentence, the next token's log-probabilities after each prefix, read as a number.
TABLE = np.asarray(jax.nn.log_softmax(np.random.default_rng(0).normal(size=(12, 3**5, 3)) * 1.5))


@functools.partial(jax.jit, static_argnames=("beams", "keep"))
def search(table, limit_B, alpha, beams, keep=1):
    def step(state):
        # A beam's tokens are read through its ancestors, as attention reads the cache.
        search, cache_BTK = state
        cache_BTK = cache_BTK.at[jnp.arange(len(table)), search.position_B].set(search.last_BK)
        prefix_BKT = jnp.take_along_axis(cache_BTK.mT, search.ancestor_BKT, axis=1)
        digit_BKT = jnp.where(search.ancestor_BKT >= 0, prefix_BKT + 1, 0)[..., 1:]
        number_BK = (digit_BKT * 3 ** jnp.arange(LONGEST)).sum(-1)
        next_BKV = jnp.take_along_axis(table, number_BK[..., None], axis=1)
        allowed_B1V = (search.position_B < limit_B)[:, None, None] | (jnp.arange(3) == END)
        best = jax.lax.top_k(jnp.where(allowed_B1V, next_BKV, -jnp.inf), 1 if beams == 1 else 3)
        limits = limit_B, jnp.full(len(table), keep)
        return advance(search, Candidates(*best), *limits, end=END, alpha=alpha), cache_BTK

    cache = jnp.zeros((len(table), LONGEST + 1, beams), jnp.int32)
    first = start(jnp.zeros(len(table), jnp.int32), beams, LONGEST + 1, keep), cache
    return jax.lax.while_loop(lambda state: ~state[0].done_B.all(), step, first)[0].finished


def next_logprobs(row, prefix):
    return row[sum((token + 1) * 3**i for i, token in enumerate(prefix))]


def outputs(found):
    return [
        [tuple(ids[:length]) for ids, length in zip(*row, strict=True)]
        for row in zip(found.token_BKT.tolist(), found.length_BK.tolist(), strict=True)
    ]


@pytest.mark.parametrize("alpha", [0.0, 0.6, 1.0, 2.0])
def test_a_wide_beam_equals_exhaustive_search(alpha):
    def score(row, ids):
        total = sum(next_logprobs(row, ids[:i])[token] for i, token in enumerate((*ids, END)))
        return total / length_penalty(len(ids) + 1, alpha)

    every = [ids for n in range(LONGEST + 1) for ids in itertools.product(range(END), repeat=n)]
    best = [sorted(every, key=lambda ids: -score(row, ids))[:3] for row in TABLE]
    found = search(TABLE, np.full(12, LONGEST), alpha, beams=24, keep=3)
    assert outputs(found) == best
    scores = [[score(row, ids) for ids in three] for row, three in zip(TABLE, best, strict=True)]
    np.testing.assert_allclose(found.score_BK, scores, rtol=1e-5)


@pytest.mark.parametrize("alpha", [0.0, 3.0])
def test_one_beam_is_greedy(alpha):
    def greedy(row, ids=()):
        token = next_logprobs(row, ids).argmax()
        return ids if token == END or len(ids) == LONGEST else greedy(row, (*ids, token))

    assert outputs(search(TABLE, np.full(12, LONGEST), alpha, 1)) == [
        [greedy(row)] for row in TABLE
    ]


@pytest.mark.parametrize("alpha", [0.0, 2.0])
def test_the_best_depends_neither_on_the_batch_nor_on_how_many_are_kept(alpha):
    limit_B = np.arange(12) % (LONGEST + 1)
    together = outputs(search(TABLE, limit_B, alpha, 2))
    assert together == [outputs(search(TABLE[[i]], limit_B[[i]], alpha, 2))[0] for i in range(12)]
    assert together == [two[:1] for two in outputs(search(TABLE, limit_B, alpha, 2, keep=2))]
    assert all(len(ids) <= limit for [ids], limit in zip(together, limit_B, strict=True))
