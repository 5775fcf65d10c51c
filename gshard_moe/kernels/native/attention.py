"""Attention within segments. The backward pass computes the scores again."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.kernels.masks import Segments
from gshard_moe.kernels.native import library


def attention(
    query_BLND: jax.Array, key_BTND: jax.Array, value_BTND: jax.Array, mask: Segments
) -> jax.Array:
    query_BL = jnp.broadcast_to(mask.query_BL, query_BLND.shape[:2]).astype(jnp.int32)
    key_BT = jnp.broadcast_to(mask.key_BT, key_BTND.shape[:2]).astype(jnp.int32)
    return _attention(mask.causal, query_BLND, key_BTND, value_BTND, query_BL, key_BT)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(causal: bool, *inputs: jax.Array) -> jax.Array:
    return library.call("attention", library.like(inputs[0]), *inputs, causal=causal)


def _backward(causal: bool, inputs: Any, dy_BLND: jax.Array) -> tuple[Any, ...]:
    results = [library.like(x) for x in inputs[:3]]
    return *library.call("attention_backward", results, *inputs, dy_BLND, causal=causal), None, None


_attention.defvjp(lambda causal, *inputs: (_attention(causal, *inputs), inputs), _backward)
