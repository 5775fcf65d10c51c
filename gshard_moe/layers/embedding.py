"""Token embeddings with their positions, and the output layer, which is usually tied to them."""

import jax
import jax.numpy as jnp
from flax import nnx

from gshard_moe.config import ModelConfig
from gshard_moe.kernels.decoding import is_prepared, prepared_output
from gshard_moe.kernels.gather import look_up
from gshard_moe.kernels.logit_chunks import Logits
from gshard_moe.kernels.loss import cross_entropy_sum
from gshard_moe.kernels.products import linear, operand
from gshard_moe.layers.positions import sinusoids
from gshard_moe.layers.weights import bias, weight
from gshard_moe.sharding.layout import constrain, in_part, shard_count

_ROW_MULTIPLE = 128  # lets the table divide over a mesh axis, with one shape on every mesh
_IMPOSSIBLE = -1e9


class Embedding(nnx.Module):
    def __init__(
        self, config: ModelConfig, vocab_size: int, rngs: nnx.Rngs, writes: bool = True
    ) -> None:
        """One that `writes` is the output layer as well."""
        M, switches = config.width, config.switches
        self.vocab_size, self.dtype = vocab_size, config.dtype
        self.sinusoids = switches.sinusoids if switches.positions == "sinusoidal" else None
        scaled = switches.scaled if config.scale_embeddings else None
        self.input_scale = M**0.5 if scaled == "input" else 1
        self.output_scale = M**-0.5 if scaled == "output" else 1
        rows = vocab_size + -vocab_size % _ROW_MULTIPLE

        def table() -> nnx.Param:
            fan_in = 1 if scaled == "output" else M
            return weight(rngs, (rows, M), ("vocab", "weight_embed"), fan_in)

        self.table = table()
        self.output = table() if writes and not config.tie_output else None
        self.bias = bias((rows,), ("vocab",)) if writes and switches.output_bias else None

    def rows(self, token_BL: jax.Array, position_BL: jax.Array) -> jax.Array:
        """Embeds whole rows, whose positions are below L."""
        return self.add(token_BL, look_up(self.first_positions(token_BL.shape[1]), position_BL))

    def first_positions(self, count: int) -> jax.Array:
        """[count,M]. Looking positions up in it saves a sine an element."""
        if not self.sinusoids:
            return jnp.zeros((count, 1))
        sinusoid_LM = sinusoids(self.sinusoids, jnp.arange(count), self.table.shape[1])
        return jax.lax.optimization_barrier(sinusoid_LM)

    def add(self, token_BL: jax.Array, sinusoid_BLM: jax.Array) -> jax.Array:
        with in_part("embeddings"):
            table_VM = constrain(self.table[...], "vocab", None)
            # Of a table in int8, XLA's own gather restores only the rows that it takes.
            is_plain = isinstance(self.table.get_value(), jax.Array)
            x_BLM = look_up(table_VM, token_BL) if is_plain else table_VM[token_BL]
            x_BLM = x_BLM.astype(jnp.float32) * self.input_scale
            x_BLM = constrain(x_BLM, "batch", "length", None) + sinusoid_BLM
            return constrain(x_BLM.astype(self.dtype), "batch", "length", "embed")

    def logits(self, x_BLM: jax.Array) -> jax.Array:
        """Float32 scores. Any past `vocab_size` are padding, and are never chosen."""
        with in_part("embeddings"):
            logits_BLV = self._scores(self._scaled(x_BLM))
            if self.bias is not None:
                logits_BLV += self._trimmed(self.bias[...][:, None])[:, 0]
            if (V := logits_BLV.shape[-1]) > self.vocab_size:
                real_V = jnp.arange(V) < self.vocab_size
                logits_BLV = jnp.where(real_V, logits_BLV, _IMPOSSIBLE)
            return constrain(logits_BLV, "batch", "length", "vocab")

    def cross_entropy(
        self, x_BLM: jax.Array, target_BL: jax.Array, real_BL: jax.Array, smoothing: float
    ) -> jax.Array:
        """The cross-entropy of `logits(x)`, summed over the real tokens."""
        with in_part("embeddings"):
            logits = self.factors(x_BLM)
            return cross_entropy_sum(*logits, target_BL, real_BL, self.vocab_size, smoothing)

    def factors(self, x_BLM: jax.Array, temperature: float = 1.0) -> Logits:
        """The factors of `logits(x) / temperature`, for kernels that never hold the product."""
        with in_part("embeddings"):
            x_BLM, table_VM = self._scaled(x_BLM), self._output_table()
            if self.bias is not None:  # as one more column, so that the kernels need no bias
                x_BLM = jnp.pad(x_BLM, [(0, 0), (0, 0), (0, 1)], constant_values=1)
                table_VM = jnp.column_stack([constrain(table_VM, "vocab", None), self.bias[...]])
            if temperature != 1:
                table_VM = table_VM.astype(jnp.float32) / temperature
            return Logits(x_BLM, self._trimmed(operand(table_VM, x_BLM)))

    def prepare_output(self, precision: str, outliers: bool) -> None:
        """Readies the output layer for decoding."""
        table = prepared_output(self._output_table(), self.vocab_size, precision, outliers)
        if table is not None:
            self.output = nnx.data(nnx.Param(table))

    def _scores(self, x_BLM: jax.Array) -> jax.Array:
        if is_prepared(table := self._output_table()):
            return linear(x_BLM, table)
        table_VM = self._trimmed(table.astype(self.dtype))
        return jnp.einsum("BLM,VM->BLV", x_BLM, table_VM, preferred_element_type=jnp.float32)

    def _scaled(self, x_BLM: jax.Array) -> jax.Array:
        return x_BLM if self.output_scale == 1 else x_BLM * self.output_scale

    def _output_table(self) -> jax.Array:
        return self.table[...] if self.output is None else self.output[...]

    def _trimmed(self, table_VM: jax.Array) -> jax.Array:
        """The table with the least padding that splits evenly over devices, and moves no row."""
        shards = shard_count("vocab")
        if shards == 1:
            return constrain(table_VM[: self.vocab_size], None, None)
        return constrain(jnp.pad(table_VM, [(0, -len(table_VM) % shards), (0, 0)]), "vocab", None)
