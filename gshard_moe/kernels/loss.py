"""Cross-entropy over a large vocabulary, without holding all the logits at once."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from gshard_moe.kernels import choice
from gshard_moe.kernels.logit_chunks import Logits, sum_over_tokens
from gshard_moe.kernels.native import loss as native
from gshard_moe.sharding import constrain


def cross_entropy_sum(
    x_BLM: jax.Array,
    table_VM: jax.Array,
    target_BL: jax.Array,
    real_BL: jax.Array,
    vocab_size: int,
    smoothing: float,
) -> jax.Array:
    """The loss of the logits `x @ table.T`, with `smoothing` over the first `vocab_size` rows."""
    form = FORMS[choice.loss(x_BLM.dtype)]
    return form(x_BLM, table_VM, target_BL, real_BL, vocab_size, smoothing)


def reference(
    x_BLM: jax.Array,
    table_VM: jax.Array,
    target_BL: jax.Array,
    real_BL: jax.Array,
    vocab_size: int,
    smoothing: float,
) -> jax.Array:
    logits_BLV = jnp.matmul(x_BLM, table_VM[:vocab_size].T, preferred_element_type=jnp.float32)
    wanted_BLV = optax.smooth_labels(jax.nn.one_hot(target_BL, vocab_size), smoothing)
    return jnp.where(real_BL, optax.softmax_cross_entropy(logits_BLV, wanted_BLV), 0).sum()


def _chunked(
    x_BLM: jax.Array,
    table_VM: jax.Array,
    target_BL: jax.Array,
    real_BL: jax.Array,
    vocab_size: int,
    smoothing: float,
) -> jax.Array:
    # Whole rows, spread as routing groups are: over every axis that splits tokens.
    x_BLM = constrain(x_BLM, "group", None, None)
    target_BL, real_BL = (constrain(a, "group", None) for a in (target_BL, real_BL))
    # The logits enter the second term linearly, so it needs only one row for each token.
    exact_VM = table_VM.astype(jnp.float32)
    mean_M = (jnp.arange(len(table_VM)) < vocab_size) / vocab_size @ exact_VM
    wanted_BLM = (1 - smoothing) * exact_VM[target_BL] + smoothing * mean_M
    wanted = jnp.where(real_BL[..., None], x_BLM * wanted_BLM, 0).sum()
    return sum_over_tokens(_log_partition, vocab_size, real_BL, Logits(x_BLM, table_VM)) - wanted


def _log_partition(logits_NV: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    top_N1 = logits_NV.max(1, keepdims=True)
    odds_NV = jnp.exp(logits_NV - top_N1)
    total_N1 = odds_NV.sum(1, keepdims=True)
    return top_N1 + jnp.log(total_N1), odds_NV, total_N1


FORMS: dict[str, Callable[..., jax.Array]] = {
    "reference": reference,
    "chunked": _chunked,
    "native": functools.partial(native.cross_entropy_sum, reference),
}
