"""Dispatch by gathering rows, in time and memory proportional to the tokens.

Each device gathers within its own groups, in a manual region. N counts its tokens and P its slots.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from gshard_moe.kernels import choice
from gshard_moe.kernels.gate import queues
from gshard_moe.kernels.gather import mix_rows, row_dots, take
from gshard_moe.routing.record import Routing
from gshard_moe.sharding.layout import if_even, manual, shard_count

_BY_TOKEN = ("group", None, None)
_BY_SLOT = (None, "group", None, None)


def dispatch(x_GSM: jax.Array, routing: Routing, num_experts: int, capacity: int) -> jax.Array:
    """Puts each token into its slots, giving [E,G,C,M]. Empty slots hold zeros."""

    def local(x_GSM: jax.Array, expert_GSK: jax.Array, slot_GSK: jax.Array) -> jax.Array:
        G, S, M = x_GSM.shape
        place_NK, choice_P = _places(expert_GSK, slot_GSK, num_experts, capacity)
        x_PM = _move(x_GSM.reshape(G * S, M), choice_P // place_NK.shape[1], place_NK)
        return x_PM.reshape(num_experts, G, capacity, M)

    embed = if_even("embed", x_GSM.shape[-1])
    region = manual(local, [("group", None, embed), *[_BY_TOKEN] * 2], (*_BY_SLOT[:3], embed))
    return region(x_GSM, routing.expert, routing.slot)


def combine(y_EGCM: jax.Array, routing: Routing) -> jax.Array:
    """The weighted sum of each token's slots, giving [G,S,M]."""

    def local(
        y_EGCM: jax.Array, expert_GSK: jax.Array, slot_GSK: jax.Array, weight_GSK: jax.Array
    ) -> jax.Array:
        E, _, C, M = y_EGCM.shape
        place_NK, choice_P = _places(expert_GSK, slot_GSK, E, C)
        weight_NK = weight_GSK.reshape(place_NK.shape)
        y_NM = _weighted_sum(y_EGCM.reshape(-1, M), weight_NK, place_NK, choice_P)
        return y_NM.reshape(*expert_GSK.shape[:2], M)

    # Each part of the width gets a copy of the weights, so that their gradients are added up.
    embed = if_even("embed", y_EGCM.shape[-1])
    weight_GSX = jnp.tile(routing.weight, shard_count(embed) if embed else 1)
    by_token = ("group", None, embed)
    region = manual(local, [(*_BY_SLOT[:3], embed), *[_BY_TOKEN] * 2, by_token], by_token)
    return region(y_EGCM, routing.expert, routing.slot, weight_GSX)


def labels(label_GSK: jax.Array, routing: Routing, num_experts: int, capacity: int) -> jax.Array:
    """Puts each choice's label into its slot, giving [E,G,C,1]. Empty slots hold -1."""

    def local(label_GSK: jax.Array, expert_GSK: jax.Array, slot_GSK: jax.Array) -> jax.Array:
        _, choice_P = _places(expert_GSK, slot_GSK, num_experts, capacity)
        return take(label_GSK.ravel() + 1, choice_P).reshape(num_experts, -1, capacity, 1) - 1

    return manual(local, [_BY_TOKEN] * 3, _BY_SLOT)(label_GSK, routing.expert, routing.slot)


def through_sorted(
    serve: Callable[[jax.Array, jax.Array], jax.Array],
    x_NM: jax.Array,
    expert_NK: jax.Array,
    weight_NK: jax.Array,
    num_experts: int,
) -> jax.Array:
    """Dispatch and combine on one device, with one row for each choice and no capacity.

    `serve` gets the rows in the order of their experts, and how many each expert has. Rows of zeros
    pad each count as the grouped product needs.
    """
    unit, choices = choice.alignment(x_NM.dtype), expert_NK.size
    P = (choices + min(num_experts, choices) * (unit - 1)) // unit * unit
    position_1Q, count_1E = queues(expert_NK.reshape(1, choices), num_experts)
    count_E = count_1E[0] + -count_1E[0] % unit
    place_NK = (count_E.cumsum() - count_E)[expert_NK] + position_1Q.reshape(expert_NK.shape)
    place_NK = jnp.where(expert_NK >= 0, place_NK, P)
    choice_P = _inverse(place_NK, P)
    y_PM = serve(_move(x_NM, choice_P // place_NK.shape[1], place_NK), count_E)
    return _weighted_sum(y_PM, weight_NK, place_NK, choice_P)


def _places(
    expert_GSK: jax.Array, slot_GSK: jax.Array, num_experts: int, capacity: int
) -> tuple[jax.Array, jax.Array]:
    """The flat slot of each choice, and the flat choice in each slot; out of range for none."""
    G, S, K = expert_GSK.shape
    P = num_experts * G * capacity
    place_GSK = (expert_GSK * G + jnp.arange(G)[:, None, None]) * capacity + slot_GSK
    place_NK = jnp.where(expert_GSK >= 0, place_GSK, P).reshape(G * S, K)
    return place_NK, _inverse(place_NK, P)


def _inverse(place_NK: jax.Array, places: int) -> jax.Array:
    choice_Q = jnp.arange(place_NK.size)
    return jnp.full(places, place_NK.size).at[place_NK.ravel()].set(choice_Q, mode="drop")


# Autodiff would transpose these gathers into scatter-adds. We know the inverse indices, so the
# backward passes are gathers too.


@jax.custom_vjp
def _move(x_NM: jax.Array, token_P: jax.Array, place_NK: jax.Array) -> jax.Array:
    return mix_rows(x_NM, token_P[:, None])


def _move_backward(place_NK: jax.Array, dx_PM: jax.Array) -> tuple[jax.Array, None, None]:
    return mix_rows(dx_PM, place_NK), None, None


_move.defvjp(lambda x, token, place: (_move(x, token, place), place), _move_backward)


@jax.custom_vjp
def _weighted_sum(
    y_PM: jax.Array, weight_NK: jax.Array, place_NK: jax.Array, choice_P: jax.Array
) -> jax.Array:
    return mix_rows(y_PM, place_NK, weight_NK)


def _weighted_sum_backward(
    saved: tuple[jax.Array, ...], dy_NM: jax.Array
) -> tuple[jax.Array, jax.Array, None, None]:
    y_PM, weight_NK, place_NK, choice_P = saved
    token_P, weight_P = choice_P // place_NK.shape[1], take(weight_NK.ravel(), choice_P)
    dy_PM = mix_rows(dy_NM, token_P[:, None], weight_P[:, None])
    return dy_PM, take(row_dots(dy_NM, token_P, y_PM), place_NK), None, None


_weighted_sum.defvjp(lambda *args: (_weighted_sum(*args), args), _weighted_sum_backward)
