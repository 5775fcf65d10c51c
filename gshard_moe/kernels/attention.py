"""Scaled dot-product attention. The fast forms never store the scores."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.kernels import choice
from gshard_moe.kernels.derivatives import with_backward
from gshard_moe.kernels.masks import Mask, Segments, dense
from gshard_moe.kernels.native import attention as native
from gshard_moe.sharding.layout import Axes, constrain, manual, recomputed_manual, shard_count

_HEADS, _ROWS = ("batch", "heads", None, None), ("batch", None)
_QUERIES, _KEYS = ("batch", "length", "heads", None), ("batch", None, "heads", None)

Dropout = Callable[[jax.Array], jax.Array]


def attend(
    query_BNLD: jax.Array,
    key_BNDT: jax.Array,
    value_BNTD: jax.Array,
    mask: Mask,
    fused: bool | None,
    bias_NLT: jax.Array | None = None,
    dropout: Dropout | None = None,
) -> jax.Array:
    """`fused` is `model.fused_attention`. The accelerators' kernels have no bias or dropout.

    Keys and values may have fewer heads, each for an equal group of the queries' heads.
    """
    form = "reference"
    if isinstance(mask, Segments):
        _, _, length, head_size = query_BNLD.shape
        form = choice.attention(query_BNLD.dtype, head_size, length, fused)
        if form == "native":
            return _native(query_BNLD, key_BNDT, value_BNTD, mask, bias_NLT, dropout)
    heads = _for_each_query(query_BNLD, key_BNDT, value_BNTD)
    if bias_NLT is not None or dropout:
        return reference(*heads, mask, bias_NLT, dropout)
    with choice.own_precision(query_BNLD.dtype):
        return FORMS[form](*heads, mask)


def _for_each_query(
    query: jax.Array, key: jax.Array, value: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """With as many heads of keys and values as there are of queries."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (constrain(x.repeat(group, axis=1), *_HEADS) for x in (key, value))
    return query, key, value


def reference(
    query_BNLD: jax.Array,
    key_BNDT: jax.Array,
    value_BNTD: jax.Array,
    mask: Mask,
    bias_NLT: jax.Array | None = None,
    dropout: Dropout | None = None,
) -> jax.Array:
    query_BNLD *= query_BNLD.shape[-1] ** -0.5
    score_BNLT = jnp.einsum(
        "BNLD,BNDT->BNLT", query_BNLD, key_BNDT, preferred_element_type=jnp.float32
    )
    if bias_NLT is not None:
        score_BNLT += bias_NLT
    # A finite floor keeps rows that see nothing, which are padding, free of NaN.
    share_BNLT = jax.nn.softmax(jnp.where(dense(mask)[:, None], score_BNLT, -1e30))
    if dropout:
        share_BNLT = dropout(share_BNLT)
    return jnp.einsum("BNLT,BNTD->BNLD", share_BNLT.astype(value_BNTD.dtype), value_BNTD)


def _flash(query: jax.Array, key: jax.Array, value: jax.Array, mask: Segments) -> jax.Array:
    """Pallas's, for a TPU."""
    from jax.experimental.pallas.ops.tpu.flash_attention import SegmentIds, flash_attention

    def local(q: jax.Array, k: jax.Array, v: jax.Array, *segments: jax.Array) -> jax.Array:
        ids = SegmentIds(*(segment.astype(jnp.int32) for segment in segments))
        return flash_attention(q * q.shape[-1] ** -0.5, k, v, segment_ids=ids, causal=mask.causal)

    region = _on_each_device(local, [_HEADS] * 3 + [_ROWS] * 2, _HEADS)
    return region(query, key.mT, value, mask.query_BL, mask.key_BT)


def _cudnn(query: jax.Array, key: jax.Array, value: jax.Array, mask: Segments) -> jax.Array:
    """cuDNN's attention. It cannot split a row, so each device attends from its own positions."""

    def local(q: jax.Array, k: jax.Array, v: jax.Array, sees_BLT: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(q, k, v, mask=sees_BLT[:, None], implementation="cudnn")

    sees_BLT = dense(mask)
    sees_BLT |= ~sees_BLT.any(-1, keepdims=True)  # padding that sees nothing could give NaN
    axes = [_QUERIES, _KEYS, _KEYS, ("batch", "length", None)]
    region = local if shard_count("length") == 1 else _on_each_device(local, axes, _QUERIES)
    return region(*_by_position(query, key, value), sees_BLT).swapaxes(1, 2)


def _on_each_device(
    local: Callable[..., jax.Array], in_axes: Sequence[Axes], out_axes: Axes
) -> Callable[..., jax.Array]:
    if shard_count("layer") > 1:
        return recomputed_manual(local, in_axes, out_axes)
    return manual(local, in_axes, out_axes, check=False)


def _native(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Segments,
    bias_NLT: jax.Array | None = None,
    dropout: Dropout | None = None,
) -> jax.Array:
    def plain(heads: Any, bias_BNTL: Any, factor_BNTL: Any, mask: Mask) -> jax.Array:
        query, key, value = (x.swapaxes(1, 2) for x in heads)
        bias_BNLT = None if bias_BNTL is None else bias_BNTL.mT
        noise = None if factor_BNTL is None else lambda share_BNLT: share_BNLT * factor_BNTL.mT
        y_BNLD = reference(*_for_each_query(query, key.mT, value), mask, bias_BNLT, noise)
        return y_BNLD.swapaxes(1, 2)

    (B, N, L, _), T = query.shape, value.shape[2]
    bias_BNTL = None if bias_NLT is None else bias_NLT.reshape(-1, N, L, T).mT.astype(jnp.float32)
    factor_BNTL = dropout(jnp.ones((B, N, L, T), jnp.float32)).mT if dropout else None
    inputs, labels = (_by_position(query, key, value), bias_BNTL), (factor_BNTL, mask)
    return with_backward(plain, native.forward, native.backward, inputs, labels).swapaxes(1, 2)


def _by_position(
    query_BNLD: jax.Array, key_BNDT: jax.Array, value_BNTD: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The layout that the projections wrote, so that the compiler cancels the transposes."""
    return query_BNLD.swapaxes(1, 2), key_BNDT.mT.swapaxes(1, 2), value_BNTD.swapaxes(1, 2)


FORMS: dict[str, Callable[..., jax.Array]] = {
    "reference": reference,
    "flash": _flash,
    "cudnn": _cudnn,
    "native": _native,
}
