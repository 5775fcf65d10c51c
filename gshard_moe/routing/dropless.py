"""Serving every token with static shapes: repeat a fixed-capacity dispatch until none is left."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.routing.record import Routing

# (expert weights, x_GSM, routing within the capacity) -> y_GSM
Serve = Callable[[Any, jax.Array, Routing], jax.Array]


def serve_in_rounds(
    serve: Serve, capacity: int, weights: Any, x_GSM: jax.Array, routing: Routing
) -> jax.Array:
    """The sum of `serve` over windows of `capacity` slots, up to the end of the longest queue."""
    return _rounds(serve, capacity, (weights, x_GSM, routing.weight), routing)


def _round(serve: Serve, capacity: int, routing: Routing, i: jax.Array, inputs: Any) -> jax.Array:
    weights, x_GSM, weight_GSK = inputs
    window = routing._replace(weight=weight_GSK).window(i * capacity, capacity)
    return serve(weights, x_GSM, window)


def _sum_rounds(
    term: Callable[[jax.Array], Any], like: Any, routing: Routing, capacity: int
) -> Any:
    return jax.lax.fori_loop(
        0,
        routing.slot.max() // capacity + 1,
        lambda i, total: jax.tree.map(jnp.add, total, term(i)),
        jax.tree.map(jnp.zeros_like, like),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rounds(serve: Serve, capacity: int, inputs: Any, routing: Routing) -> jax.Array:
    def output(i: jax.Array) -> jax.Array:
        return _round(serve, capacity, routing, i, inputs)

    return _sum_rounds(output, inputs[1], routing, capacity)


def _forward(serve: Serve, capacity: int, inputs: Any, routing: Routing) -> tuple[jax.Array, Any]:
    return _rounds(serve, capacity, inputs, routing), (inputs, routing)


def _backward(serve: Serve, capacity: int, saved: Any, dy_GSM: jax.Array) -> tuple[Any, None]:
    # A loop of unknown length cannot keep residuals, so each round is computed again.
    inputs, routing = saved

    def gradient(i: jax.Array) -> Any:
        _, pullback = jax.vjp(functools.partial(_round, serve, capacity, routing, i), inputs)
        return pullback(dy_GSM)[0]

    return _sum_rounds(gradient, inputs, routing, capacity), None


_rounds.defvjp(_forward, _backward)
