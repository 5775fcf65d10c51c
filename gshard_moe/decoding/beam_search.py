"""Batched beam search over a step function. It knows nothing of the model.

Letters in names: B sentences, K beams, T steps, V vocabulary.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

_BLOCK = 64


class Step(Protocol):
    def __call__(
        self,
        token_BK: jax.Array,
        position: jax.Array,
        ancestor_BKT: jax.Array,
        done_B: jax.Array,
        cache: Any,
        /,
    ) -> tuple[jax.Array, Any]:
        """Log-probabilities [B,K,V] of the token after `token_BK`, and the new cache.

        `ancestor_BKT` tells in which beam each earlier position of a hypothesis was computed, and
        is -1 after `position`. So the cache is only ever added to.
        """


class Hypotheses(NamedTuple):
    """Best first. A place that no hypothesis took has the score -inf."""

    token_BKT: jax.Array
    length_BK: jax.Array  # without the end mark
    score_BK: jax.Array


class _Search(NamedTuple):
    position: jax.Array
    last_BK: jax.Array
    token_BKT: jax.Array
    ancestor_BKT: jax.Array
    logprob_BK: jax.Array
    finished: Hypotheses
    done_B: jax.Array
    cache: Any


def length_penalty(length: jax.Array, alpha: float) -> jax.Array:
    """GNMT's divisor of a log-probability; `length` counts the end mark."""
    return ((5 + length) / 6) ** alpha


def beam_search(
    step: Step,
    cache: Any,
    start_B: jax.Array,
    limit_B: jax.Array,
    *,
    end: int,
    beams: int,
    steps: int,
    alpha: float,
    keep: int = 1,
) -> Hypotheses:
    """The `keep` best outputs of each sentence, of at most `limit_B` < `steps` tokens.

    A sentence stops only once no live hypothesis could still enter its result. So the result
    depends on no other sentence, and the best one does not depend on `keep`. A negative limit
    marks a row of padding.
    """
    B, K = len(start_B), beams

    def advance(s: _Search) -> _Search:
        t = s.position
        ancestor_BKT = s.ancestor_BKT.at[:, :, t].set(jnp.arange(K))
        next_BKV, cache = step(s.last_BK, t, ancestor_BKT, s.done_B, s.cache)
        V = next_BKV.shape[-1]
        allowed_B1V = (t < limit_B)[:, None, None] | (jnp.arange(V) == end)
        total_BKV = jnp.where(allowed_B1V, s.logprob_BK[..., None] + next_BKV, -jnp.inf)

        # Twice K candidates: at most K of them end, so K always go on.
        total_BC, flat_BC = _top_k_of_many(total_BKV.reshape(B, K * V), 2 * K)
        parent_BC, word_BC = jnp.divmod(flat_BC, V)
        ends_BC = word_BC == end

        # An end counts only among the best K, which makes one beam a greedy search.
        finishes_BK = ends_BC[:, :K] & ~s.done_B[:, None]
        new = Hypotheses(
            _pick(s.token_BKT, parent_BC[:, :K]),
            jnp.full((B, K), t),
            jnp.where(finishes_BK, total_BC[:, :K] / length_penalty(t + 1, alpha), -jnp.inf),
        )
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), s.finished, new)
        score_BK, best_BK = _top_k(both.score_BK, keep)
        finished = jax.tree.map(lambda x: _pick(x, best_BK), both)._replace(score_BK=score_BK)

        logprob_BK, live_BK = _top_k(jnp.where(ends_BC, -jnp.inf, total_BC), K)
        parent_BK, word_BK = _pick(parent_BC, live_BK), _pick(word_BC, live_BK)
        # A log-probability only falls, and the longest output divides it by the most.
        bound_B = logprob_BK[:, 0] / length_penalty(limit_B + 1, alpha)
        is_settled_B = bound_B <= finished.score_BK[:, -1]
        if K == 1:  # greedy search never looks past an end, whatever the length penalty might gain
            is_settled_B |= ends_BC[:, 0]
        return _Search(
            position=t + 1,
            last_BK=word_BK,
            token_BKT=_pick(s.token_BKT, parent_BK).at[:, :, t].set(word_BK),
            ancestor_BKT=_pick(ancestor_BKT, parent_BK),
            logprob_BK=logprob_BK,
            finished=finished,
            done_B=s.done_B | (t >= limit_B) | is_settled_B,
            cache=cache,
        )

    first = _Search(
        position=jnp.int32(0),
        last_BK=jnp.broadcast_to(start_B[:, None], (B, K)),
        token_BKT=jnp.zeros((B, K, steps), jnp.int32),
        ancestor_BKT=jnp.full((B, K, steps), -1, jnp.int32),
        logprob_BK=jnp.full((B, K), -jnp.inf, jnp.float32).at[:, 0].set(0),
        finished=Hypotheses(
            jnp.zeros((B, keep, steps), jnp.int32),
            jnp.zeros((B, keep), jnp.int32),
            jnp.full((B, keep), -jnp.inf, jnp.float32),
        ),
        done_B=limit_B < 0,
        cache=cache,
    )
    return jax.lax.while_loop(lambda s: ~s.done_B.all(), advance, first).finished


def _top_k(x_BN: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """As `jax.lax.top_k`, which may sort whole rows. An index with the value -inf means nothing."""

    def take(x_BN: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        index_B = x_BN.argmax(1)
        taken_BN = jax.nn.one_hot(index_B, x_BN.shape[1], dtype=bool)
        return jnp.where(taken_BN, -jnp.inf, x_BN), (x_BN.max(1), index_B)

    _, (value_KB, index_KB) = jax.lax.scan(take, x_BN, length=k)
    return value_KB.T, index_KB.T


def _top_k_of_many(x_BN: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Reads `x` once: the k largest values lie in the k blocks with the largest maxima."""
    B, N = x_BN.shape
    x_BN = jnp.pad(x_BN, [(0, 0), (0, -N % _BLOCK)], constant_values=-jnp.inf)
    blocks = x_BN.reshape(B, -1, _BLOCK)
    top_BK, block_BK = _top_k(blocks.max(2), k)
    chosen = jnp.where(top_BK[..., None] > -jnp.inf, _pick(blocks, block_BK), -jnp.inf)
    value_BK, index_BK = _top_k(chosen.reshape(B, k * _BLOCK), k)
    return value_BK, _pick(block_BK, index_BK // _BLOCK) * _BLOCK + index_BK % _BLOCK


def _pick(x: jax.Array, index_BK: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, index_K: row[index_K])(x, index_BK)
