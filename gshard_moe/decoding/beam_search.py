"""One step of beam search, for sentences that are each at their own position.

Letters in names: B sentences, K beams, T steps, C candidates, N terms of F forms.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

FORMS = 2  # of a term: within a sentence, and at its start


class Candidates(NamedTuple):
    """Each beam's likeliest next tokens. K + 1 are enough, as only one can be the end mark."""

    logprob_BKC: jax.Array
    token_BKC: jax.Array
    # In a search for terms: what ranks them in place of their probability, and how far they got.
    priority_BKC: jax.Array | None = None
    progress_BKCNF: jax.Array | None = None


class Hypotheses(NamedTuple):
    """Best first. A place that no hypothesis took has the score -inf."""

    token_BKT: jax.Array
    length_BK: jax.Array  # without the end mark
    score_BK: jax.Array


class Search(NamedTuple):
    position_B: jax.Array
    last_BK: jax.Array
    token_BKT: jax.Array
    ancestor_BKT: jax.Array  # the beam that computes each position, or -1 after this one
    logprob_BK: jax.Array
    finished: Hypotheses
    progress_BKNF: jax.Array

    @property
    def live_BK(self) -> jax.Array:
        return self.logprob_BK > -jnp.inf

    @property
    def done_B(self) -> jax.Array:
        return ~self.live_BK.any(1)


def length_penalty(length: jax.Array, alpha: jax.Array | float) -> jax.Array:
    """GNMT's divisor of a log-probability; `length` counts the end mark."""
    return ((5 + length) / 6) ** alpha


def start(token_B: jax.Array, beams: int, steps: int, keep: int, terms: int = 0) -> Search:
    """A search for the `keep` best outputs of under `steps` tokens, with one live beam."""
    B, K = len(token_B), beams
    return Search(
        position_B=jnp.zeros(B, jnp.int32),
        last_BK=jnp.broadcast_to(token_B[:, None], (B, K)),
        token_BKT=jnp.zeros((B, K, steps), jnp.int32),
        ancestor_BKT=jnp.broadcast_to(-jnp.sign(jnp.arange(steps)), (B, K, steps)),
        logprob_BK=jnp.broadcast_to(jnp.where(jnp.arange(K), -jnp.inf, jnp.float32(0)), (B, K)),
        finished=Hypotheses(
            jnp.zeros((B, keep, steps), jnp.int32),
            jnp.zeros((B, keep), jnp.int32),
            jnp.full((B, keep), -jnp.inf, jnp.float32),
        ),
        progress_BKNF=jnp.zeros((B, K, terms, FORMS), jnp.int32),
    )


def advance(
    search: Search,
    next: Candidates,
    limit_B: jax.Array,
    keep_B: jax.Array,
    *,
    end: int,
    alpha: jax.Array | float,
) -> Search:
    """At position `limit_B`, the only candidate must be `end`.

    A beam lives for as long as it could still enter its sentence's best `keep_B`. So the result
    depends on no other sentence, and the best hypothesis does not depend on how many are kept.
    """
    (B, K, C), t_B1 = next.token_BKC.shape, search.position_B[:, None]
    total_BKC = search.logprob_BK[..., None] + next.logprob_BKC
    total_BKC = jnp.where(search.live_BK[..., None], total_BKC, -jnp.inf)

    # Twice K candidates: at most K of them end, so K can always go on.
    priority_BKC = total_BKC if next.priority_BKC is None else next.priority_BKC
    priority_BC, flat_BC = jax.lax.top_k(priority_BKC.reshape(B, K * C), min(2 * K, K * C))
    total_BC = _pick(total_BKC.reshape(B, K * C), flat_BC)
    parent_BC, word_BC = flat_BC // C, _pick(next.token_BKC.reshape(B, K * C), flat_BC)
    ends_BC = word_BC == end

    # An end counts only among the best K.
    score_BK = total_BC[:, :K] / length_penalty(t_B1 + 1, alpha)
    new = Hypotheses(
        _pick(search.token_BKT, parent_BC[:, :K]),
        jnp.broadcast_to(t_B1, (B, K)),
        jnp.where(ends_BC[:, :K], score_BK, -jnp.inf),
    )
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), search.finished, new)
    _, best_BK = jax.lax.top_k(both.score_BK, search.finished.score_BK.shape[1])
    finished = jax.tree.map(lambda x: _pick(x, best_BK), both)

    _, kept_BK = jax.lax.top_k(jnp.where(ends_BC, -jnp.inf, priority_BC), K)
    logprob_BK = _pick(jnp.where(ends_BC, -jnp.inf, total_BC), kept_BK)
    parent_BK, word_BK = _pick(parent_BC, kept_BK), _pick(word_BC, kept_BK)
    # A log-probability only falls, and the longest output divides it by the most.
    bound_BK = logprob_BK / length_penalty(limit_B[:, None] + 1, alpha)
    worst_B1 = _pick(finished.score_BK, keep_B[:, None] - 1)
    progress_BKNF = search.progress_BKNF
    if next.progress_BKCNF is not None:
        progress_BCNF = next.progress_BKCNF.reshape(B, K * C, -1, FORMS)
        progress_BKNF = _pick(progress_BCNF, _pick(flat_BC, kept_BK))
    offset_B1T = jnp.arange(search.token_BKT.shape[2]) - t_B1[..., None]
    return Search(
        position_B=jnp.minimum(search.position_B + 1, limit_B),
        last_BK=word_BK,
        token_BKT=jnp.where(
            offset_B1T == 0, word_BK[..., None], _pick(search.token_BKT, parent_BK)
        ),
        ancestor_BKT=jnp.where(
            offset_B1T == 1, jnp.arange(K)[:, None], _pick(search.ancestor_BKT, parent_BK)
        ),
        logprob_BK=jnp.where(bound_BK > worst_B1, logprob_BK, -jnp.inf),
        finished=finished,
        progress_BKNF=progress_BKNF,
    )


def _pick(x: jax.Array, index_BK: jax.Array) -> jax.Array:
    index = jnp.expand_dims(index_BK, range(2, x.ndim))
    return jnp.take_along_axis(x, index, 1, mode="promise_in_bounds")
