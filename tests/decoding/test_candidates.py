import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe.config import DecodeConfig
from gshard_moe.decoding.beam_search import start
from gshard_moe.decoding.candidates import Rules, candidates

LOGITS_V = np.float32([2, 1, 0.5, -1, -1.5, 3])
ALLOWED_V = np.arange(6) < 5


def offered(written, rows=1, beams=4, given=-1, is_tag=False, **options):
    search = start(jnp.zeros(rows, int), beams, 12, 1)
    search = search._replace(
        position_B=jnp.full(rows, len(written)),
        token_BKT=search.token_BKT.at[..., : len(written)].set(np.int32(written)),
    )
    stream_B3 = jnp.zeros((rows, 3), int).at[:, 1].set(jnp.arange(rows))
    rules = Rules(ALLOWED_V, jnp.full(rows, given), jnp.full(rows, is_tag), stream_B3)
    logits_BKV = jnp.broadcast_to(LOGITS_V, (rows, beams, 6))
    found = jax.jit(candidates, static_argnums=3)(
        logits_BKV, search, rules, DecodeConfig(**options)
    )
    return np.asarray(found.token_BKC[:, 0]), np.asarray(found.logprob_BKC[:, 0])


def possible(written, **options):
    [token_C], [logprob_C] = offered(written, **options)
    return {int(t): float(p) for t, p in zip(token_C, logprob_C, strict=True) if p > -np.inf}


@pytest.mark.parametrize(
    ("written", "size", "banned"),
    [
        ([], 1, set()),
        ([3, 1], 1, {1, 3}),
        ([1, 2, 1, 3, 1], 2, {2, 3}),
        ([0, 0], 2, {0}),
        ([0], 2, set()),
        ([1, 2, 3, 4, 2, 0, 1, 2], 3, {3}),
        ([0, 0], 3, set()),
        ([0, 0, 0], 40, set()),
    ],
)
def test_no_ngram_occurs_twice(written, size, banned):
    assert set(range(5)) - possible(written, no_repeat_ngram=size).keys() == banned


def test_the_repetition_penalty_applies_once_to_each_written_token():
    expected_V = jax.nn.log_softmax(LOGITS_V * np.float32([1, 0.5, 1, 2, 1, 1]))
    found = possible([1, 3, 1], repetition_penalty=2)
    assert found == pytest.approx(dict(enumerate(expected_V[:5].tolist())), abs=1e-5)


def test_a_given_token_is_the_only_one_whatever_the_other_rules_say():
    logprob = float(jax.nn.log_softmax(LOGITS_V)[3])
    assert possible([3], given=3, no_repeat_ngram=1) == pytest.approx({3: logprob}, abs=1e-5)
    assert possible([], given=5, is_tag=True) == {5: 0}


@pytest.mark.parametrize(("temperature", "top_k"), [(1, None), (2, None), (None, 2), (0.5, 99)])
def test_samples_follow_the_distribution(temperature, top_k):
    token_B1, logprob_B1 = offered([], 4000, 1, temperature=temperature, top_k=top_k)
    expected_C = jax.nn.softmax(LOGITS_V[:5][:top_k] / (temperature or 1))
    np.testing.assert_allclose(np.bincount(token_B1[:, 0]) / 4000, expected_C, atol=0.025)
    np.testing.assert_allclose(logprob_B1, jax.nn.log_softmax(LOGITS_V)[token_B1], atol=1e-5)
