"""The likeliest few tokens of each beam, without a log-softmax of the whole vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gshard_moe.kernels import choice
from gshard_moe.kernels.native import library

_BLOCK = 64


class Likeliest(NamedTuple):
    """Best first. A token whose logit is -inf means nothing."""

    logit_RC: jax.Array
    token_RC: jax.Array
    normaliser_R: jax.Array  # the log-sum-exp of all logits, allowed or not


def likeliest(
    logits_RV: jax.Array, allowed_V: jax.Array, live_R: jax.Array, count: int
) -> Likeliest:
    """The result is undefined in rows that are not live."""
    return FORMS[choice.decoding()](logits_RV, allowed_V, live_R, count)


def reference(
    logits_RV: jax.Array, allowed_V: jax.Array, live_R: jax.Array, count: int
) -> Likeliest:
    """The C largest values lie in the C blocks with the largest maxima."""
    R, V = logits_RV.shape
    x_RV = jnp.where(allowed_V, logits_RV, -jnp.inf)
    x_RV = jnp.pad(x_RV, [(0, 0), (0, -V % _BLOCK)], constant_values=-jnp.inf)
    blocks = x_RV.reshape(R, -1, _BLOCK)
    top_RC, block_RC = _top_k(blocks.max(2), count)
    chosen = jnp.take_along_axis(blocks, block_RC[..., None], 1)
    chosen = jnp.where(top_RC[..., None] > -jnp.inf, chosen, -jnp.inf)
    logit_RC, index_RC = _top_k(chosen.reshape(R, count * _BLOCK), count)
    token_RC = jnp.take_along_axis(block_RC, index_RC // _BLOCK, 1) * _BLOCK + index_RC % _BLOCK
    return Likeliest(logit_RC, token_RC, jax.nn.logsumexp(logits_RV, 1))


def _top_k(x_RN: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Equals `jax.lax.top_k`, which may sort whole rows."""

    def take(x_RN: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        index_R = x_RN.argmax(1)
        taken_RN = jax.nn.one_hot(index_R, x_RN.shape[1], dtype=bool)
        return jnp.where(taken_RN, -jnp.inf, x_RN), (x_RN.max(1), index_R)

    _, (value_KR, index_KR) = jax.lax.scan(take, x_RN, length=k)
    return value_KR.T, index_KR.T


def _native(logits_RV: jax.Array, allowed_V: jax.Array, live_R: jax.Array, count: int) -> Likeliest:
    results = [
        jax.ShapeDtypeStruct((len(live_R), count), jnp.float32),
        jax.ShapeDtypeStruct((len(live_R), count), jnp.int32),
        library.like(live_R, jnp.float32),
    ]
    return Likeliest(*library.call("likeliest", results, logits_RV, allowed_V, live_R))


FORMS = {"reference": reference, "native": _native}
