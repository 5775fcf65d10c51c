"""Serving every token, with static shapes and work in proportion to the tokens.

A device sorts its tokens by expert for a grouped product. Where experts lie on several shards,
tokens first travel to theirs: a dispatch of fixed capacity, repeated until none is left. The first
round nearly always serves all, so it alone keeps its residuals and overlaps its all-to-alls.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gshard_moe.kernels.formula import Weights
from gshard_moe.kernels.low_rank import Adapted
from gshard_moe.routing.dispatch import by_index
from gshard_moe.routing.dispatch.exchange import chunk_count, exchange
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

SLACK = 1.25  # room over an even load, so that one round is usually enough


class _Inputs(NamedTuple):
    """What has a gradient."""

    weights: Weights
    x_GSM: jax.Array
    weight_GSK: jax.Array


class _Plan(NamedTuple):
    queues: Routing  # with shards in the place of experts
    local_GSK: jax.Array  # each choice's expert within its shard


def serve_all(experts: Experts, weights: Weights, x_GSM: jax.Array, routing: Routing) -> jax.Array:
    """The weighted sum of each token's experts."""
    (_, S, K), E = routing.expert.shape, len(weights.wi)
    shards = shard_count("expert") if if_even("expert", E) else 1
    if shards == 1:
        rows = x_GSM[None], routing.expert[None], routing.weight[None]
        return _on_shards(experts, weights, *rows, (None, "group"))[0]

    shard_GSK, local_GSK = jnp.divmod(routing.expert, E // shards)  # -1 stays a shard of -1
    queues = routing._replace(expert=shard_GSK, slot=queue_positions(shard_GSK, shards))
    capacity = min(math.ceil(SLACK * K * S / shards), K * S)
    plan = _Plan(queues, local_GSK)
    serve = with_current_rules(functools.partial(_round, experts, shards, capacity))
    inputs, rest_GSM = _later_rounds(serve, capacity, _Inputs(weights, x_GSM, routing.weight), plan)
    return serve(plan, None, inputs) + rest_GSM


def _on_shards(
    experts: Experts,
    weights: Weights,
    x_PGSM: jax.Array,
    expert_PGSK: jax.Array,
    weight_PGSK: jax.Array,
    axes: tuple[str | None, str],
    recomputed: bool = False,
) -> jax.Array:
    """Each of P shards serves its own rows with its own experts.

    It must be `recomputed` where a custom backward pass differentiates it, or a pipeline's stages
    would mix.
    """
    mlp = if_even("mlp", weights.wi.shape[2])
    arrays, structure = jax.tree.flatten(weights)

    def local(x: jax.Array, expert: jax.Array, weight: jax.Array, *arrays: Any) -> jax.Array:
        own = jax.tree.unflatten(structure, arrays)
        x_NM, expert_NK, weight_NK = (a.reshape(-1, a.shape[-1]) for a in (x, expert, weight))
        serve = functools.partial(experts, own)
        y_NM = by_index.through_sorted(serve, x_NM, expert_NK, weight_NK, len(own.wi))
        return y_NM.reshape(1, *x.shape)  # one term of the sum over the hidden width's parts

    rows = (*axes, None, None)
    make = recomputed_manual if recomputed else functools.partial(manual, check=False)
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
    experts: Experts, shards: int, capacity: int, plan: _Plan, later: Any, inputs: _Inputs
) -> jax.Array:
    """The first round, or the one whose number is `later`."""
    is_first = later is None
    start = 0 if is_first else later * capacity
    window = plan.queues._replace(weight=inputs.weight_GSK).window(start, capacity)
    parts = shard_count("embed") if if_even("embed", inputs.x_GSM.shape[-1]) else 1

    def serve(x_PGCX: jax.Array) -> jax.Array:
        x_PGCM, expert_PGC1 = _without_labels(x_PGCX, parts)
        ones, axes = jnp.ones(expert_PGC1.shape), ("expert", "expert_group")
        return _on_shards(experts, inputs.weights, x_PGCM, expert_PGC1, ones, axes, not is_first)

    x_PGCM = by_index.dispatch(inputs.x_GSM, window, shards, capacity)
    expert_PGC1 = by_index.labels(plan.local_GSK, window, shards, capacity)
    chunks = chunk_count(x_PGCM, len(inputs.weights.wi)) if is_first else 1
    y_PGCM = exchange(serve, _with_labels(x_PGCM, expert_PGC1, parts), chunks)
    return by_index.combine(y_PGCM, window)


# A token's expert travels in its row, as an all-to-all of its own would take the overlap away.
# Every dtype holds hexadecimal digits exactly, and eight of them keep the rows aligned.
_SHIFTS = np.arange(0, 32, 4, dtype=np.int32)


def _with_labels(x_PGCM: jax.Array, expert_PGC1: jax.Array, parts: int) -> jax.Array:
    """Each of the W `parts` of the width ends in the digits, so that none changes its device."""
    P, G, C, _ = x_PGCM.shape
    digit_PGC8 = (((expert_PGC1 + 1) >> _SHIFTS) & 15).astype(x_PGCM.dtype)
    digit_PGCW8 = jnp.repeat(digit_PGC8[:, :, :, None], parts, axis=3)
    x_PGCWX = jnp.concatenate([x_PGCM.reshape(P, G, C, parts, -1), digit_PGCW8], axis=4)
    return x_PGCWX.reshape(P, G, C, -1)


def _without_labels(x_PGCX: jax.Array, parts: int) -> tuple[jax.Array, jax.Array]:
    P, G, C, _ = x_PGCX.shape
    x_PGCWX = constrain(x_PGCX, "expert", "expert_group", None, None).reshape(P, G, C, parts, -1)
    digit_PGC8 = x_PGCWX[:, :, :, 0, -len(_SHIFTS) :].astype(jnp.int32)
    expert_PGC1 = (digit_PGC8 << _SHIFTS).sum(-1, keepdims=True) - 1
    return x_PGCWX[..., : -len(_SHIFTS)].reshape(P, G, C, -1), expert_PGC1


def _add_later(total: Any, term: Callable[[jax.Array], Any], plan: _Plan, capacity: int) -> Any:
    rounds = plan.queues.slot.max() // capacity + 1
    return jax.lax.fori_loop(1, rounds, lambda i, to: jax.tree.map(jnp.add, to, term(i)), total)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _later_rounds(
    serve: Callable[..., jax.Array], capacity: int, inputs: _Inputs, plan: _Plan
) -> tuple[_Inputs, jax.Array]:
    """`inputs` again, and the sum of all rounds but the first.

    The first round reads these `inputs`, so that the others add to its gradients in place.
    """
    zeros_GSM = jnp.zeros_like(inputs.x_GSM)
    return inputs, _add_later(zeros_GSM, lambda i: serve(plan, i, inputs), plan, capacity)


def _forward(serve: Any, capacity: int, inputs: _Inputs, plan: _Plan) -> tuple[Any, Any]:
    return _later_rounds(serve, capacity, inputs, plan), (inputs, plan)


def _backward(serve: Any, capacity: int, saved: Any, cotangents: Any) -> tuple[_Inputs, None]:
    # A loop of unknown length cannot keep residuals, so each round is computed again.
    (inputs, plan), (of_first, dy_GSM) = saved, cotangents

    def gradient(i: jax.Array) -> _Inputs:
        _, pullback = jax.vjp(functools.partial(serve, plan, i), inputs)
        return pullback(dy_GSM)[0]

    return _add_later(of_first, gradient, plan, capacity), None


_later_rounds.defvjp(_forward, _backward)
