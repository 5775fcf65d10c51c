"""How a model knows where a token stands: sinusoids in its embedding, or a bias on attention."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gshard_moe.config import ModelConfig

_FAIRSEQ_OFFSET = 2  # it counts on from the id of its padding


def sinusoids(kind: str, position_BL: jax.Array, width: int) -> jax.Array:
    """[B,L,M], for any `Architecture.positions` but `relative`."""
    index_M, half = np.arange(width), width // 2
    if kind == "interleaved":
        is_cosine_M, exponent_M = index_M % 2, index_M // 2 * 2 / width
    elif kind == "halves":
        is_cosine_M, exponent_M = index_M // half, index_M % half / half
    else:
        is_cosine_M, exponent_M = index_M // half, index_M % half / (half - 1)
        position_BL = position_BL + _FAIRSEQ_OFFSET
    frequency_M = np.float32(10_000.0**-exponent_M)
    return jnp.sin(position_BL[..., None] * frequency_M + np.float32(is_cosine_M * np.pi / 2))


class RelativePositions(nnx.Module):
    """T5's bias for each head, by a key's distance from the query. A stack's layers share it.

    A packed sentence is one unbroken run, so its distances are those of its places in the row.
    """

    def __init__(self, config: ModelConfig, causal: bool) -> None:
        self.causal, self.farthest = causal, config.position_distance
        shape = config.position_buckets, config.heads
        self.table = nnx.Param(jnp.zeros(shape), logical_axes=(None, None))

    def __call__(self, query_L: jax.Array, key_T: jax.Array) -> jax.Array:
        """[N,L,T], from the positions of queries and keys."""
        offset_LT = jnp.clip(key_T - query_L[:, None], -self.farthest, self.farthest)
        table_NO = self.table[...][self._buckets()].T  # O counts the offsets
        return table_NO[:, offset_LT + self.farthest]

    def _buckets(self) -> np.ndarray:
        """Near offsets have one each, and far ones share them on a logarithmic scale."""
        offset_O = np.arange(-self.farthest, self.farthest + 1)
        count = self.table.shape[0] // (1 if self.causal else 2)  # for each direction
        distance_O = np.maximum(-offset_O, 0) if self.causal else np.abs(offset_O)
        near = count // 2
        # In float32, as the public models were trained: some distances lie on a bucket's edge.
        log_O = np.log(np.maximum(distance_O, near) / near).astype(np.float32)
        far_O = near + (log_O / np.float32(np.log(self.farthest / near)) * (count - near)).astype(
            int
        )
        bucket_O = np.where(distance_O < near, distance_O, np.minimum(far_O, count - 1))
        return bucket_O if self.causal else bucket_O + count * (offset_O > 0)
