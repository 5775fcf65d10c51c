"""The compiled part of the engine: it lets sentences into their slots, and decodes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gshard_moe.config import DecodeConfig
from gshard_moe.decoding import beam_search, constraints
from gshard_moe.decoding.beam_search import Candidates, Hypotheses, Search
from gshard_moe.decoding.candidates import Rules, candidates
from gshard_moe.decoding.slots import Arrivals, Shape, Tasks
from gshard_moe.decoding.weights import Prepared
from gshard_moe.kernels.cache import Prompts, View
from gshard_moe.kernels.decoding import cache_dtype, for_rows
from gshard_moe.kernels.masks import SHARED, Segments
from gshard_moe.layers.block import BlockCache, Context
from gshard_moe.layers.cached_stack import CachedStack
from gshard_moe.models import Seq2Seq
from gshard_moe.routing import Languages
from gshard_moe.sharding import constrain


class State(NamedTuple):
    """What stays on the devices between calls."""

    search: Search
    caches: list[list[BlockCache]]  # of each model
    clock: jax.Array


def empty(decoders: Sequence[CachedStack], shape: Shape, precision: str) -> State:
    search = _start(jnp.zeros(shape.slots, int), shape)
    search = search._replace(logprob_BK=jnp.full_like(search.logprob_BK, -jnp.inf))
    sizes = shape.slots, shape.steps * shape.beams, shape.length
    caches = [decoder.empty_cache(*sizes, cache_dtype(precision)) for decoder in decoders]
    return State(_by_slot(search), caches, jnp.int32(0))


def run(
    state: State,
    models: Sequence[Prepared],
    writable_V: jax.Array,
    closing_V: jax.Array | None,
    arrivals: Arrivals,
    tasks: Tasks,
    wanted: jax.Array,
    most_steps: jax.Array,
    *,
    shape: Shape,
    decode: DecodeConfig,
    end: int,
) -> tuple[State, tuple[jax.Array, Hypotheses]]:
    """Decodes until `wanted` slots are free. Also returns which are, and what each has found."""
    has_encoder = isinstance(models[0][0], Seq2Seq)
    real_BL = jnp.arange(shape.length) < tasks.length_B[:, None]
    prompts = None if has_encoder else Prompts(real_BL, arrivals.shared)
    sinusoids = [model.embedding.first_positions(shape.length + shape.steps) for model, _ in models]

    def predict(i: int, state: State) -> tuple[jax.Array, list[BlockCache]]:
        (model, decoder), (search, caches, clock) = models[i], state
        embedding, stack = for_rows((model.embedding, decoder), search.live_BK)
        view = View(search.ancestor_BKT, search.live_BK, search.position_B, clock, None, prompts)
        languages = Languages(*tasks.language_BA2[:, i].T[..., None])
        x_BKM = embedding.add(search.last_BK, sinusoids[i][view.place_B, None])
        y_BKM, own = stack(x_BKM, caches[i], view, real_BL if has_encoder else None, languages)
        return embedding.logits(y_BKM), own

    def step(counted: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        count, state = counted
        logits, caches = zip(*(predict(i, state) for i in range(len(models))), strict=True)
        logits_BKV, search = _mixed(logits), state.search
        rules = Rules(
            allowed_V=jnp.pad(writable_V, (0, logits_BKV.shape[2] - len(writable_V))),
            given_B=jnp.take_along_axis(tasks.given_BT, search.position_B[:, None], 1)[:, 0],
            is_tag_B=search.position_B < tasks.tags_B,
            stream_B3=tasks.stream_B3,
            read_B=0 if has_encoder else tasks.length_B,
        )
        if shape.terms:
            is_first_B = search.position_B == tasks.tags_B
            wanted_BKW = constraints.wanted_tokens(tasks.term_BNFU, search, is_first_B)
            rules = rules._replace(wanted_BKW=wanted_BKW)
        found = candidates(logits_BKV, search, rules, decode)
        if closing_V is not None:
            is_chosen_B1 = search.position_B[:, None] > 0
            found = _ended(found, closing_V[search.last_BK] & is_chosen_B1, end)
        if shape.terms:
            found = constraints.constrained(found, tasks.term_BNFU, search, end)
        search = beam_search.advance(
            search, found, tasks.limit_B, tasks.keep_B, end=end, alpha=decode.length_penalty
        )
        # The clock wraps, as a server may take more steps than 32 bits can count.
        return count + 1, State(_by_slot(search), list(caches), (state.clock + 1) % shape.steps)

    def goes_on(counted: tuple[jax.Array, State]) -> jax.Array:
        count, state = counted
        return (state.search.done_B.sum() < wanted) & (count < most_steps)

    state = _admit(state, models, arrivals, tasks, shape)
    _, state = jax.lax.while_loop(goes_on, step, (jnp.int32(0), state))
    return state, (state.search.done_B, state.search.finished)


def _start(token_B: jax.Array, shape: Shape) -> Search:
    return beam_search.start(token_B, shape.beams, shape.steps, shape.keep, shape.terms)


def _admit(
    state: State, models: Sequence[Prepared], arrivals: Arrivals, tasks: Tasks, shape: Shape
) -> State:
    def renewed(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(arrivals.is_new_B, range(1, old.ndim)), new, old)

    logprob_BK = jnp.where(arrivals.is_kept_B[:, None], state.search.logprob_BK, -jnp.inf)
    search = state.search._replace(logprob_BK=logprob_BK)
    search = jax.tree.map(renewed, _start(tasks.start_B, shape), search)
    caches = [
        _read(own, state.caches[i], arrivals, tasks.language_BA2[:, i])
        for i, own in enumerate(models)
    ]
    return State(_by_slot(search), caches, state.clock)


def _read(
    prepared: Prepared, caches: list[BlockCache], arrivals: Arrivals, language_B2: jax.Array
) -> list[BlockCache]:
    """Puts the new sources into one model's caches."""
    token_RL, slot_RL, position_RL, *_, shared = arrivals
    real_RL = slot_RL < len(language_B2)
    model, decoder = for_rows(prepared, real_RL)
    language_RL2 = jnp.take(language_B2, slot_RL, 0, fill_value=0)
    languages = Languages(*jnp.unstack(language_RL2, axis=2))
    segment_RL = jnp.where(real_RL, slot_RL + 1, 0)
    if isinstance(model, Seq2Seq):
        memory_RLM, _ = model.encode_rows(token_RL, segment_RL, position_RL, languages=languages)
        return decoder.remember(caches, memory_RLM, slot_RL, position_RL)
    segment_RL = jnp.where(real_RL & (position_RL < shared), SHARED, segment_RL)
    mask = Segments(segment_RL, segment_RL, causal=True)
    context = Context(~real_RL, position_RL, mask, languages=languages)
    x_RLM = model.embedding.rows(token_RL, position_RL)
    return decoder.read(caches, x_RLM, context, slot_RL, shared)


def _mixed(logits: Sequence[jax.Array]) -> jax.Array:
    """Logits for the mean of the models' probabilities."""
    if len(logits) == 1:
        return logits[0]
    return jnp.log(sum(map(jax.nn.softmax, logits)) + jnp.finfo(jnp.float32).tiny)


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
