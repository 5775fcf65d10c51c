"""Making beam search write given terms, by dynamic beam allocation (Post and Vilar 2018).

Hypotheses fall into banks by how much of the terms they hold, and the banks take turns in filling
the beam. The best hypothesis of the highest bank always stays, and so one always gets to the end.

Letters in names: those of `beam_search`, N terms of F forms, and U tokens. A form ends with -1,
and a hypothesis's progress in it counts the tokens that it has written.
"""

import jax
import jax.numpy as jnp

from gshard_moe.decoding.beam_search import Candidates, Search


def wanted_tokens(term_BNFU: jax.Array, search: Search, is_first_B: jax.Array) -> jax.Array:
    """[B,K,NF]: the next token of each missing term, or -1. Its second form begins a sentence."""
    B, K, _, F = search.progress_BKNF.shape
    next_BKNF = _next(term_BNFU, search.progress_BKNF)
    is_missing_BKN1 = (next_BKNF >= 0).all(3, keepdims=True)
    may_begin_B11F = (jnp.arange(F) == is_first_B[:, None])[:, None, None]
    is_wanted_BKNF = is_missing_BKN1 & (may_begin_B11F | (search.progress_BKNF > 0))
    return jnp.where(is_wanted_BKNF, next_BKNF, -1).reshape(B, K, -1)


def constrained(found: Candidates, term_BNFU: jax.Array, search: Search, end: int) -> Candidates:
    """Rules out an early end, and gives each candidate its progress and its priority."""
    (B, K, C), U = found.token_BKC.shape, term_BNFU.shape[3]
    token_BKC11, before_BK1NF = found.token_BKC[..., None, None], search.progress_BKNF[:, :, None]
    next_BK1NF = _next(term_BNFU, search.progress_BKNF)[:, :, None]
    begins_BKCNF = token_BKC11 == term_BNFU[:, None, None, ..., 0]
    progress_BKCNF = jnp.where(token_BKC11 == next_BK1NF, before_BK1NF + 1, begins_BKCNF)
    progress_BKCNF = jnp.where(next_BK1NF < 0, before_BK1NF, progress_BKCNF)

    length_B11NF = (term_BNFU >= 0).sum(3)[:, None, None]
    holds_BKCN = (progress_BKCNF == length_B11NF).any(4)
    begun_BKC = jnp.where(holds_BKCN[..., None], 0, progress_BKCNF).max((3, 4))
    bank_BKC = holds_BKCN.sum(3) * U + begun_BKC

    is_early_BKC = (found.token_BKC == end) & ~holds_BKCN.all(3)
    logprob_BKC = jnp.where(is_early_BKC, -jnp.inf, found.logprob_BKC)
    total_BKC = search.logprob_BK[..., None] + logprob_BKC
    # One that would end without its terms can only append them, so it yields to any that has more.
    held_BK = jnp.where(search.live_BK, (next_BK1NF[:, :, 0] < 0).any(3).sum(2), -1)
    yields_BK = (found.token_BKC[..., 0] == end) & (held_BK < held_BK.max(1, keepdims=True))
    total_BKC = jnp.where((search.live_BK & ~yields_BK)[..., None], total_BKC, -jnp.inf)
    priority_BKC = _priority(total_BKC.reshape(B, -1), bank_BKC.reshape(B, -1)).reshape(B, K, C)
    return Candidates(logprob_BKC, found.token_BKC, priority_BKC, progress_BKCNF)


def _next(term_BNFU: jax.Array, progress_BKNF: jax.Array) -> jax.Array:
    return jnp.take_along_axis(term_BNFU[:, None], progress_BKNF[..., None], 4)[..., 0]


def _priority(total_BC: jax.Array, bank_BC: jax.Array) -> jax.Array:
    """Each bank's best, then each one's second, and so on. In each turn the highest bank leads."""
    C = total_BC.shape[1]
    own_BC1, other_B1C = total_BC[..., None], total_BC[:, None]
    is_behind_BCC = (other_B1C > own_BC1) | ((other_B1C == own_BC1) & jnp.tri(C, k=-1, dtype=bool))
    turn_BC = (is_behind_BCC & (bank_BC[..., None] == bank_BC[:, None])).sum(2)
    is_possible_BC = total_BC > -jnp.inf
    highest_B1 = jnp.where(is_possible_BC, bank_BC, 0).max(1, keepdims=True)
    place_BC = jnp.where(bank_BC == highest_B1, 0, 1 + is_behind_BCC.sum(2))
    return jnp.where(is_possible_BC, -(turn_BC * (C + 1) + place_BC), -jnp.inf)
