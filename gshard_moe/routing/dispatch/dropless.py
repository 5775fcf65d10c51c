"""Serving every token, with static shapes and work in proportion to the tokens.

A device sorts its tokens by expert for a grouped product. Where experts lie on several shards,
tokens first travel to theirs: a dispatch of fixed capacity, repeated until none is left.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.kernels.formula import Weights
from gshard_moe.kernels.low_rank import Adapted
from gshard_moe.routing.dispatch import by_index
from gshard_moe.routing.gating import queue_positions
from gshard_moe.routing.record import Routing
from gshard_moe.sharding import constrain, manual
from gshard_moe.sharding.layout import (
    Axes,
    if_even,
    recomputed_manual,
    shard_count,
    with_current_rules,
)

# (a shard's weights, rows sorted by expert, how many each expert has) -> their outputs
Experts = Callable[[Weights, jax.Array, jax.Array], jax.Array]

_SLACK = 1.25  # room over an even load, so that one round is usually enough


def serve_all(experts: Experts, weights: Weights, x_GSM: jax.Array, routing: Routing) -> jax.Array:
    """The weighted sum of each token's experts."""
    (_, S, K), E = routing.expert.shape, len(weights.wi)
    shards = shard_count("expert") if if_even("expert", E) else 1
    if shards == 1:
        inputs = x_GSM[None], routing.expert[None], routing.weight[None]
        return _on_shards(experts, weights, *inputs, (None, "group"))[0]

    shard_GSK, local_GSK = jnp.divmod(routing.expert, E // shards)  # -1 stays a shard of -1
    queues = routing._replace(expert=shard_GSK, slot=queue_positions(shard_GSK, shards))
    capacity = min(math.ceil(_SLACK * K * S / shards), K * S)
    serve = with_current_rules(functools.partial(_round, experts, shards, capacity))
    return _rounds(serve, capacity, (weights, x_GSM, routing.weight), (queues, local_GSK))


def _on_shards(
    experts: Experts,
    weights: Weights,
    x_PGSM: jax.Array,
    expert_PGSK: jax.Array,
    weight_PGSK: jax.Array,
    axes: tuple[str | None, str],
) -> jax.Array:
    """Each of P shards serves its own rows with its own experts."""
    mlp = if_even("mlp", weights.wi.shape[2])
    arrays, structure = jax.tree.flatten(weights)

    def local(x: jax.Array, expert: jax.Array, weight: jax.Array, *arrays: Any) -> jax.Array:
        own = jax.tree.unflatten(structure, arrays)
        x_NM, expert_NK, weight_NK = (a.reshape(-1, a.shape[-1]) for a in (x, expert, weight))
        serve = functools.partial(experts, own)
        y_NM = by_index.through_sorted(serve, x_NM, expert_NK, weight_NK, len(own.wi))
        return y_NM.reshape(1, *x.shape)  # one term of the sum over the hidden width's parts

    rows = (*axes, None, None)
    make = recomputed_manual if axes[0] else functools.partial(manual, check=False)
    in_axes = [rows, rows, rows, *_axes_of(weights, axes[0], mlp)]
    return make(local, in_axes, (mlp, *rows))(x_PGSM, expert_PGSK, weight_PGSK, *arrays).sum(0)


def _axes_of(weights: Weights, expert: str | None, mlp: str | None) -> list[Axes]:
    """For each array of the weights, in order."""

    def of_matrix(w: Any, inputs: str | None, outputs: str | None) -> list[Axes]:
        if isinstance(w, Adapted):
            return [(expert, inputs, outputs), (expert, inputs, None), (expert, None, outputs)]
        return [] if w is None else [(expert, inputs, outputs)]

    return [
        *of_matrix(weights.wi, None, mlp),
        *of_matrix(weights.wo, mlp, None),
        *of_matrix(weights.wv, None, mlp),
        *([] if weights.bi is None else [(expert, mlp)]),
    ]


def _round(
    experts: Experts, shards: int, capacity: int, plan: Any, i: jax.Array, inputs: Any
) -> jax.Array:
    (weights, x_GSM, weight_GSK), (queues, local_GSK) = inputs, plan
    window = queues._replace(weight=weight_GSK).window(i * capacity, capacity)

    def exchanged(a_PGCX: jax.Array) -> jax.Array:
        a_PGCX = constrain(a_PGCX, None, "group", None, None)
        return constrain(a_PGCX, "expert", "expert_group", None, None)

    x_PGCM = exchanged(by_index.dispatch(x_GSM, window, shards, capacity))
    expert_PGC1 = exchanged(by_index.labels(local_GSK, window, shards, capacity))
    ones = jnp.ones(expert_PGC1.shape)
    y_PGCM = _on_shards(experts, weights, x_PGCM, expert_PGC1, ones, ("expert", "expert_group"))
    y_PGCM = constrain(y_PGCM, "expert", "expert_group", None, None)
    return by_index.combine(constrain(y_PGCM, None, "group", None, None), window)


def _sum_rounds(term: Callable[[jax.Array], Any], like: Any, plan: Any, capacity: int) -> Any:
    return jax.lax.fori_loop(
        0,
        plan[0].slot.max() // capacity + 1,
        lambda i, total: jax.tree.map(jnp.add, total, term(i)),
        jax.tree.map(jnp.zeros_like, like),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rounds(serve: Callable[..., jax.Array], capacity: int, inputs: Any, plan: Any) -> jax.Array:
    return _sum_rounds(lambda i: serve(plan, i, inputs), inputs[1], plan, capacity)


def _forward(serve: Any, capacity: int, inputs: Any, plan: Any) -> tuple[jax.Array, Any]:
    return _rounds(serve, capacity, inputs, plan), (inputs, plan)


def _backward(serve: Any, capacity: int, saved: Any, dy_GSM: jax.Array) -> tuple[Any, None]:
    # A loop of unknown length cannot keep residuals, so each round is computed again.
    inputs, plan = saved

    def gradient(i: jax.Array) -> Any:
        _, pullback = jax.vjp(functools.partial(serve, plan, i), inputs)
        return pullback(dy_GSM)[0]

    return _sum_rounds(gradient, inputs, plan, capacity), None


_rounds.defvjp(_forward, _backward)
