"""From a step's logits to each beam's next tokens: the likeliest, a sample, or one that is given.

Letters in names: those of `beam_search`, and V the vocabulary.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gshard_moe.config import DecodeConfig
from gshard_moe.decoding.beam_search import Candidates, Search
from gshard_moe.kernels.likeliest import likeliest


class Rules(NamedTuple):
    """What restricts the candidates of one step."""

    allowed_V: jax.Array
    given_B: jax.Array  # the token that must come next, or -1
    is_tag_B: jax.Array  # whether that only names the language, and so adds nothing to the score
    stream_B3: jax.Array  # the numbers that fix a sentence's draws
    read_B: jax.Array | int = 0  # tokens of a prompt before the search, which number the draws too
    wanted_BKW: jax.Array | None = None  # tokens that are candidates however unlikely, or -1


def candidates(
    logits_BKV: jax.Array, search: Search, rules: Rules, decode: DecodeConfig
) -> Candidates:
    B, K, V = logits_BKV.shape
    is_free_B11 = rules.given_B[:, None, None] < 0
    logits_BKV = _against_repeats(logits_BKV, search, is_free_B11, decode)

    # With one candidate, one beam stops at its first end mark, as greedy search should.
    count = decode.top_k or (K + 1 if K > 1 else 1)
    rows = logits_BKV.reshape(B * K, V), rules.allowed_V, search.live_BK.ravel()
    found = likeliest(*rows, min(count, V))
    logit_BKC, token_BKC, normaliser_BK1 = (x.reshape(B, K, -1) for x in found)
    if decode.top_k:
        logit_BKC, token_BKC = _drawn(logit_BKC, token_BKC, search, rules, decode)
    elif decode.samples:
        options = jnp.where(rules.allowed_V, logits_BKV, -jnp.inf), jnp.arange(V)[None, None]
        logit_BKC, token_BKC = _drawn(*options, search, rules, decode)
    if rules.wanted_BKW is not None:
        token_BKC = jnp.where(logit_BKC > -jnp.inf, token_BKC, -1)
        logit_BKC, token_BKC = _distinct(logits_BKV, jnp.dstack([token_BKC, rules.wanted_BKW]))

    given_B11 = jnp.maximum(rules.given_B, 0)[:, None, None]
    given_BK1 = jnp.take_along_axis(logits_BKV, given_B11, 2) - normaliser_BK1
    given_BK1 = jnp.where(rules.is_tag_B[:, None, None], 0, given_BK1)
    given_BKC = jnp.where(jnp.arange(token_BKC.shape[2]), -jnp.inf, given_BK1)
    return Candidates(
        jnp.where(is_free_B11, logit_BKC - normaliser_BK1, given_BKC),
        jnp.where(is_free_B11, token_BKC, given_B11),
    )


def _distinct(logits_BKV: jax.Array, token_BKC: jax.Array) -> tuple[jax.Array, jax.Array]:
    """These tokens' logits, which are -inf for a repeat and for -1."""
    is_earlier_CC = jnp.tri(token_BKC.shape[2], k=-1, dtype=bool)
    is_repeat_BKC = ((token_BKC[..., None] == token_BKC[:, :, None]) & is_earlier_CC).any(3)
    is_void_BKC, token_BKC = is_repeat_BKC | (token_BKC < 0), jnp.maximum(token_BKC, 0)
    logit_BKC = jnp.take_along_axis(logits_BKV, token_BKC, 2)
    return jnp.where(is_void_BKC, -jnp.inf, logit_BKC), token_BKC


def _drawn(
    logit_B1C: jax.Array, token_B1C: jax.Array, search: Search, rules: Rules, decode: DecodeConfig
) -> tuple[jax.Array, jax.Array]:
    temperature = 1.0 if decode.temperature is None else decode.temperature

    def own(logit_C: jax.Array, stream_3: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(stream_3[:2].astype(jnp.uint32), impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, stream_3[2]), position)
        return draw(logit_C, key, temperature, decode.top_p or 1)

    place_B = rules.read_B + search.position_B
    index_B11 = jax.vmap(own)(logit_B1C[:, 0], rules.stream_B3, place_B)[:, None, None]
    logit_B11, token_B11 = (jnp.take_along_axis(x, index_B11, 2) for x in (logit_B1C, token_B1C))
    return logit_B11, token_B11


def _against_repeats(
    logits_BKV: jax.Array, search: Search, applies_B11: jax.Array, decode: DecodeConfig
) -> jax.Array:
    token_BKT, position_B11 = search.token_BKT, search.position_B[:, None, None]
    place_T = jnp.arange(token_BKT.shape[2])
    is_written_B1T = (place_T < position_B11) & applies_B11

    def changed(logits_BKV: jax.Array, where_BKT: jax.Array, new: jax.Array | float) -> jax.Array:
        index_BKT = jnp.where(where_BKT, token_BKT, logits_BKV.shape[2])
        return jnp.put_along_axis(logits_BKV, index_BKT, new, 2, inplace=False, mode="drop")

    if (penalty := decode.repetition_penalty) != 1:  # as in CTRL (Keskar et al. 2019)
        old_BKT = jnp.take_along_axis(logits_BKV, token_BKT, 2)
        new_BKT = jnp.where(old_BKT < 0, old_BKT * penalty, old_BKT / penalty)
        logits_BKV = changed(logits_BKV, is_written_B1T, new_BKT)
    if 0 < (size := decode.no_repeat_ngram) < len(place_T):
        # The token at a place is banned if the ones before it are the ones just written.
        repeats_BKT = is_written_B1T & (place_T >= size - 1)
        for back in range(1, size):
            recent_BK1 = jnp.take_along_axis(token_BKT, jnp.maximum(position_B11 - back, 0), 2)
            repeats_BKT &= jnp.roll(token_BKT, back, 2) == recent_BK1
        logits_BKV = changed(logits_BKV, repeats_BKT, -jnp.inf)
    return logits_BKV


def draw(logits_V: jax.Array, key: jax.Array, temperature: float, top_p: float) -> jax.Array:
    """Draws from the fewest tokens that hold `top_p` of the mass. Temperature 0 is greedy."""
    if temperature == 0:
        return logits_V.argmax()
    logits_V = (logits_V - logits_V.max()) / temperature
    if top_p < 1:
        sorted_V = jnp.sort(logits_V, descending=True)
        last = jnp.sum(jax.nn.softmax(sorted_V).cumsum()[:-1] < top_p)
        logits_V = jnp.where(logits_V >= sorted_V[last], logits_V, -jnp.inf)
    return jax.random.categorical(key, logits_V)
