"""Token embeddings with sinusoidal positions, tied to the output layer."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from gshard_moe.kernels.loss import cross_entropy_sum
from gshard_moe.kernels.products import operand
from gshard_moe.layers.weights import weight
from gshard_moe.sharding.layout import constrain, in_part, shard_count

_ROW_MULTIPLE = 128  # lets the table divide over a mesh axis, with one shape on every mesh
_IMPOSSIBLE = -1e9


class Embedding(nnx.Module):
    def __init__(self, vocab_size: int, width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.vocab_size = vocab_size
        self.dtype = dtype
        rows = vocab_size + -vocab_size % _ROW_MULTIPLE
        self.table = weight(rngs, (rows, width), ("vocab", "weight_embed"), fan_in=width)

    def __call__(self, token_BL: jax.Array, position_BL: jax.Array) -> jax.Array:
        return self._add(token_BL, _sinusoids(position_BL, self.table.shape[1]))

    def rows(self, token_BL: jax.Array, position_BL: jax.Array) -> jax.Array:
        """The same for whole rows, whose positions are below L. It saves a sine an element."""
        sinusoid_LM = _sinusoids(jnp.arange(token_BL.shape[1]), self.table.shape[1])
        return self._add(token_BL, jax.lax.optimization_barrier(sinusoid_LM)[position_BL])

    def _add(self, token_BL: jax.Array, sinusoid_BLM: jax.Array) -> jax.Array:
        width = self.table.shape[1]
        with in_part("embeddings"):
            x_BLM = constrain(self.table[...], "vocab", None)[token_BL] * width**0.5
            x_BLM = constrain(x_BLM, "batch", "length", None) + sinusoid_BLM
            return constrain(x_BLM.astype(self.dtype), "batch", "length", "embed")

    def logits(self, x_BLM: jax.Array) -> jax.Array:
        """Float32 scores. Any past `vocab_size` are padding, and are never chosen."""
        with in_part("embeddings"):
            table_VM = self._output_table(self.table[...].astype(self.dtype))
            logits_BLV = jnp.einsum(
                "BLM,VM->BLV", x_BLM, table_VM, preferred_element_type=jnp.float32
            )
            if len(table_VM) > self.vocab_size:
                real_V = jnp.arange(len(table_VM)) < self.vocab_size
                logits_BLV = jnp.where(real_V, logits_BLV, _IMPOSSIBLE)
            return constrain(logits_BLV, "batch", "length", "vocab")

    def cross_entropy(
        self, x_BLM: jax.Array, target_BL: jax.Array, real_BL: jax.Array, smoothing: float
    ) -> jax.Array:
        """Of `logits(x)`, summed over the real tokens."""
        with in_part("embeddings"):
            table_VM = self._output_table(operand(self.table[...], x_BLM))
            return cross_entropy_sum(
                x_BLM, table_VM, target_BL, real_BL, self.vocab_size, smoothing
            )

    def _output_table(self, table_VM: jax.Array) -> jax.Array:
        """With as little padding as gives every device an equal part, and moves no row."""
        shards = shard_count("vocab")
        if shards == 1:
            return constrain(table_VM[: self.vocab_size], None, None)
        return constrain(jnp.pad(table_VM, [(0, -len(table_VM) % shards), (0, 0)]), "vocab", None)


def _sinusoids(position_BL: jax.Array, width: int) -> jax.Array:
    index_M = np.arange(width)
    frequency_M = np.float32(10_000.0 ** -(index_M // 2 * 2 / width))
    phase_M = np.float32(index_M % 2 * np.pi / 2)  # odd columns are cosines
    return jnp.sin(position_BL[..., None] * frequency_M + phase_M)
