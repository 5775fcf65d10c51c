"""Attention within segments. The backward pass computes the scores again.

A bias and the factors of dropout are [B,N,T,L], where the bias's B may be 1. Either may be None.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.kernels.masks import Segments
from gshard_moe.kernels.native import library

Factors = jax.Array | None

_BLOCK = 16  # queries


def forward(heads: Sequence[jax.Array], bias: Factors, dropout: Factors, mask: Segments) -> Any:
    """`heads` are the queries [B,L,N,D], and the keys and values [B,T,N,D]."""
    B, L, N, _ = heads[0].shape
    statistics = jax.ShapeDtypeStruct((B, N, 2 * (L + -L % _BLOCK)), jnp.float32)
    results = library.like(heads[0]), statistics
    y_BLND, statistics = _call("attention", results, heads, bias, dropout, mask)
    return y_BLND, y_BLND, statistics


def backward(
    heads: Sequence[jax.Array], bias: Factors, dropout: Factors, mask: Segments, *rest: jax.Array
) -> tuple[Sequence[jax.Array], Factors]:
    """The `rest` is what `forward` kept, and the result's gradient."""
    results = [library.like(x) for x in heads]
    if bias is not None:
        results.append(jax.ShapeDtypeStruct((len(heads[0]), *bias.shape[1:]), jnp.float32))
    found = _call("attention_backward", results, heads, bias, dropout, mask, *rest)
    if bias is None:
        return tuple(found), None
    return tuple(found[:3]), found[3].sum(0, keepdims=True) if len(bias) == 1 else found[3]


def _call(
    name: str,
    results: Any,
    heads: Sequence[jax.Array],
    bias: Factors,
    dropout: Factors,
    mask: Segments,
    *rest: jax.Array,
) -> Any:
    query_BL = jnp.broadcast_to(mask.query_BL, heads[0].shape[:2]).astype(jnp.int32)
    key_BT = jnp.broadcast_to(mask.key_BT, heads[1].shape[:2]).astype(jnp.int32)
    by_score = [jnp.zeros(0) if x is None else x for x in (bias, dropout)]
    inputs = *heads, query_BL, key_BT, *by_score, *rest
    return library.call(name, results, *inputs, causal=mask.causal)
