"""Sampling over a step function. It knows nothing of the model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# (the last token of each row, its position, the cache) -> logits [B,V], the new cache
Step = Callable[[jax.Array, jax.Array, Any], tuple[jax.Array, Any]]


def draw(logits_V: jax.Array, key: jax.Array, temperature: float, top_p: float) -> jax.Array:
    """From the fewest likeliest tokens that hold `top_p` of the mass. Temperature 0 is greedy."""
    if temperature == 0:
        return logits_V.argmax()
    logits_V = (logits_V - logits_V.max()) / temperature
    if top_p < 1:
        sorted_V = jnp.sort(logits_V, descending=True)
        last = jnp.sum(jax.nn.softmax(sorted_V).cumsum()[:-1] < top_p)
        logits_V = jnp.where(logits_V >= sorted_V[last], logits_V, -jnp.inf)
    return jax.random.categorical(key, logits_V)


def sample(
    step: Step,
    cache: Any,
    given_BT: jax.Array,
    key_B: jax.Array,
    *,
    end: int,
    temperature: float,
    top_p: float,
) -> jax.Array:
    """Fills the places of `given` that hold -1. After its end mark, a row has only end marks."""

    def advance(state: tuple[jax.Array, jax.Array, Any]) -> tuple[jax.Array, jax.Array, Any]:
        t, token_BT, cache = state
        logits_BV, cache = step(token_BT[:, t], t, cache)
        drawn_B = jax.vmap(
            lambda logits_V, key: draw(logits_V, jax.random.fold_in(key, t), temperature, top_p)
        )(logits_BV, key_B)
        drawn_B = jnp.where(token_BT[:, t] == end, end, drawn_B)
        next_B = jnp.where(given_BT[:, t + 1] < 0, drawn_B, given_BT[:, t + 1])
        return t + 1, token_BT.at[:, t + 1].set(next_B), cache

    def unfinished(state: tuple[jax.Array, jax.Array, Any]) -> jax.Array:
        t, token_BT, _ = state
        return (t + 1 < token_BT.shape[1]) & (token_BT[:, t] != end).any()

    first = jnp.int32(0), jnp.where(given_BT < 0, end, given_BT), cache
    return jax.lax.while_loop(unfinished, advance, first)[1]
