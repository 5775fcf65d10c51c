"""The compiled part of the engine: it lets sentences into their slots, and decodes them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gshard_moe.config import DecodeConfig
from gshard_moe.decoding import beam_search
from gshard_moe.decoding.beam_search import Candidates, Hypotheses, Search
from gshard_moe.decoding.candidates import Rules, candidates
from gshard_moe.decoding.slots import Arrivals, Shape, Tasks
from gshard_moe.kernels.cache import Prompts, View
from gshard_moe.kernels.decoding import cache_dtype, for_rows
from gshard_moe.kernels.masks import SHARED, Segments
from gshard_moe.layers.block import BlockCache, Context
from gshard_moe.layers.cached_stack import CachedStack
from gshard_moe.models import Model, Seq2Seq
from gshard_moe.routing import Languages
from gshard_moe.sharding import constrain


class State(NamedTuple):
    """What stays on the devices between calls."""

    search: Search
    caches: list[BlockCache]
    clock: jax.Array


def empty(decoder: CachedStack, shape: Shape, precision: str) -> State:
    search = beam_search.start(jnp.zeros(shape.slots, int), shape.beams, shape.steps, shape.keep)
    search = search._replace(logprob_BK=jnp.full_like(search.logprob_BK, -jnp.inf))
    places = shape.steps * shape.beams
    caches = decoder.empty_cache(shape.slots, places, shape.length, cache_dtype(precision))
    return State(_by_slot(search), caches, jnp.int32(0))


def run(
    state: State,
    model: Model,
    decoder: CachedStack,
    writable_V: jax.Array,
    closing_V: jax.Array | None,
    arrivals: Arrivals,
    tasks: Tasks,
    wanted: jax.Array,
    *,
    shape: Shape,
    decode: DecodeConfig,
    end: int,
) -> tuple[State, tuple[jax.Array, Hypotheses]]:
    """Decodes until `wanted` slots are free. Also returns which are, and what each has found."""
    has_encoder = isinstance(model, Seq2Seq)
    real_BL = jnp.arange(shape.length) < tasks.length_B[:, None]
    prompts = None if has_encoder else Prompts(real_BL, arrivals.shared)
    sinusoid_TM = model.embedding.first_positions(shape.length + shape.steps)

    def step(state: State) -> State:
        search, caches, clock = state
        embedding, stack = for_rows((model.embedding, decoder), search.live_BK)
        view = View(search.ancestor_BKT, search.live_BK, search.position_B, clock, None, prompts)
        languages = Languages(*tasks.language_B2.T[..., None])
        x_BKM = embedding.add(search.last_BK, sinusoid_TM[view.place_B, None])
        y_BKM, caches = stack(x_BKM, caches, view, real_BL if has_encoder else None, languages)
        logits_BKV = embedding.logits(y_BKM)

        rules = Rules(
            allowed_V=jnp.pad(writable_V, (0, logits_BKV.shape[2] - len(writable_V))),
            given_B=jnp.take_along_axis(tasks.given_BT, search.position_B[:, None], 1)[:, 0],
            is_tag_B=search.position_B < tasks.tags_B,
            stream_B3=tasks.stream_B3,
            read_B=0 if has_encoder else tasks.length_B,
        )
        found = candidates(logits_BKV, search, rules, decode)
        if closing_V is not None:
            is_chosen_B1 = search.position_B[:, None] > 0
            found = _ended(found, closing_V[search.last_BK] & is_chosen_B1, end)
        alpha = decode.length_penalty
        search = beam_search.advance(search, found, tasks.limit_B, end=end, alpha=alpha)
        return State(_by_slot(search), caches, clock + 1)

    state = _admit(state, model, decoder, arrivals, tasks, shape)
    state = jax.lax.while_loop(lambda state: state.search.done_B.sum() < wanted, step, state)
    return state, (state.search.done_B, state.search.finished)


def _admit(
    state: State,
    model: Model,
    decoder: CachedStack,
    arrivals: Arrivals,
    tasks: Tasks,
    shape: Shape,
) -> State:
    def renewed(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(arrivals.is_new_B, range(1, old.ndim)), new, old)

    first = beam_search.start(tasks.start_B, shape.beams, shape.steps, shape.keep)
    state = state._replace(search=_by_slot(jax.tree.map(renewed, first, state.search)))
    token_RL, slot_RL, position_RL, _, shared = arrivals
    real_RL = slot_RL < shape.slots
    model, decoder = for_rows((model, decoder), real_RL)
    language_RL2 = jnp.take(tasks.language_B2, slot_RL, 0, fill_value=0)
    languages = Languages(*jnp.unstack(language_RL2, axis=2))
    segment_RL = jnp.where(real_RL, slot_RL + 1, 0)
    if isinstance(model, Seq2Seq):
        memory_RLM, _ = model.encode_rows(token_RL, segment_RL, position_RL, languages=languages)
        caches = decoder.remember(state.caches, memory_RLM, slot_RL, position_RL)
    else:
        segment_RL = jnp.where(real_RL & (position_RL < shared), SHARED, segment_RL)
        mask = Segments(segment_RL, segment_RL, causal=True)
        context = Context(~real_RL, position_RL, mask, languages=languages)
        x_RLM = model.embedding.rows(token_RL, position_RL)
        caches = decoder.read(state.caches, x_RLM, context, slot_RL, shared)
    return state._replace(caches=caches)


def _ended(found: Candidates, is_over_BK: jax.Array, end: int) -> Candidates:
    """After a token that closes the output, the end mark comes at no cost."""
    is_over_BK1 = is_over_BK[..., None]
    certain_C = jnp.where(jnp.arange(found.token_BKC.shape[2]), -jnp.inf, 0)
    return Candidates(
        jnp.where(is_over_BK1, certain_C, found.logprob_BKC),
        jnp.where(is_over_BK1, end, found.token_BKC),
    )


def _by_slot(tree: Any) -> Any:
    return jax.tree.map(lambda x: constrain(x, "batch", *[None] * (x.ndim - 1)), tree)
