"""Attention by an accelerator's own kernel, which never stores the scores."""

import jax
import jax.numpy as jnp

from gshard_moe.errors import UserError
from gshard_moe.layers.masks import Segments, dense
from gshard_moe.sharding import manual

_HEADS, _ROWS = ("batch", "heads", None, None), ("batch", None)


def on_tpu(query: jax.Array, key: jax.Array, value: jax.Array, mask: Segments) -> jax.Array:
    """Pallas's flash attention. It takes what `attention.attend` takes."""
    from jax.experimental.pallas.ops.tpu.flash_attention import SegmentIds, flash_attention

    if query.shape[2] % 128:
        raise UserError("model.fused_attention on a TPU needs a data.row_length of n x 128.")

    def local(q: jax.Array, k: jax.Array, v: jax.Array, *segments: jax.Array) -> jax.Array:
        ids = SegmentIds(*(segment.astype(jnp.int32) for segment in segments))
        return flash_attention(q, k, v, segment_ids=ids, causal=mask.causal)

    region = manual(local, [_HEADS] * 3 + [_ROWS] * 2, _HEADS, check=False)
    return region(query, key.mT, value, mask.query_BL, mask.key_BT)


def on_gpu(query: jax.Array, key: jax.Array, value: jax.Array, mask: Segments) -> jax.Array:
    """cuDNN's, with the same arguments."""
    if query.dtype != jnp.bfloat16:
        raise UserError("model.fused_attention on a GPU needs model.dtype: bfloat16.")
    y_BLND = jax.nn.dot_product_attention(
        query.swapaxes(1, 2),
        key.mT.swapaxes(1, 2),
        value.swapaxes(1, 2),
        mask=dense(mask)[:, None],
        scale=1.0,
        implementation="cudnn",
    )
    return y_BLND.swapaxes(1, 2)


KERNELS = {"tpu": on_tpu, "gpu": on_gpu}
