"""Attention within segments. The backward pass computes the scores again."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.kernels.masks import Segments
from gshard_moe.kernels.native import library


def forward(
    query_BLND: jax.Array, key_BTND: jax.Array, value_BTND: jax.Array, mask: Segments
) -> jax.Array:
    inputs = query_BLND, key_BTND, value_BTND
    return _call("attention", library.like(query_BLND), inputs, mask)


def backward(
    query_BLND: jax.Array,
    key_BTND: jax.Array,
    value_BTND: jax.Array,
    mask: Segments,
    dy_BLND: jax.Array,
) -> Sequence[jax.Array]:
    inputs = query_BLND, key_BTND, value_BTND
    return _call("attention_backward", [library.like(x) for x in inputs], inputs, mask, dy_BLND)


def _call(
    name: str, results: Any, inputs: Sequence[jax.Array], mask: Segments, *rest: jax.Array
) -> Any:
    query_BL = jnp.broadcast_to(mask.query_BL, inputs[0].shape[:2]).astype(jnp.int32)
    key_BT = jnp.broadcast_to(mask.key_BT, inputs[1].shape[:2]).astype(jnp.int32)
    return library.call(name, results, *inputs, query_BL, key_BT, *rest, causal=mask.causal)
