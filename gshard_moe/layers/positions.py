"""How a model knows where a token stands: by its embedding, a bias on attention, or a rotation."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gshard_moe.config import ModelConfig
from gshard_moe.kernels.rotary import rotate

_FAIRSEQ_OFFSET = 2  # it counts on from the id of its padding


def sinusoids(kind: str, position_BL: jax.Array, width: int) -> jax.Array:
    """[B,L,M], in one of the arrangements of `Architecture.sinusoids`."""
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


def rotary_frequencies(config: ModelConfig) -> tuple[float, ...]:
    """The angle by which each pair of a head turns from one position to the next."""
    size = config.attention.head_size
    frequency_H = config.rope_base ** -(np.arange(0, size, 2) / size)
    if scaling := config.rope_scaling:
        turns_H = frequency_H * scaling.original_length / (2 * np.pi)
        limits = scaling.low_frequency, scaling.high_frequency
        frequency_H *= np.interp(turns_H, limits, (1 / scaling.factor, 1))
    return tuple(frequency_H.tolist())


class Rotation(NamedTuple):
    """Rotary positions (Su et al. 2021), arranged as in Llama. H counts the pairs of a head."""

    cosine_BLH: jax.Array
    sine_BLH: jax.Array

    @classmethod
    def at(cls, position_BL: jax.Array, frequency_H: Sequence[float]) -> Self:
        angle_BLH = position_BL[..., None] * np.array(frequency_H, np.float32)
        # Or the compiler would compute them again for every head.
        return jax.lax.optimization_barrier(cls(jnp.cos(angle_BLH), jnp.sin(angle_BLH)))

    def __call__(self, x_BLND: jax.Array) -> jax.Array:
        return rotate(x_BLND, *self)


class RelativePositions(nnx.Module):
    """T5's bias for each head, by a key's distance from the query. A stack's layers share it."""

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
