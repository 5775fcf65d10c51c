"""The weighted sum of each token's experts in one kernel, for experts that fit a CPU's cache.

N counts tokens, and K the choices of each. Expert -1 is no choice.
"""

import jax
import jax.numpy as jnp

from gshard_moe.kernels import choice
from gshard_moe.kernels.derivatives import with_backward
from gshard_moe.kernels.formula import Weights, feed_forward
from gshard_moe.kernels.native import experts as native


def suits(weights: Weights, x: jax.Array) -> bool:
    """Whether `mix_experts` can serve. Weights that are adapted or packed are not arrays."""
    if not isinstance(weights.wi, jax.Array):
        return False
    *_, M, H = weights.wi.shape
    return choice.mixture(x.dtype, weights.activation, weights.bi is not None, M * H) == "native"


def mix_experts(weights: Weights, x: jax.Array, weight: jax.Array, expert: jax.Array) -> jax.Array:
    """`x` is [...,M], and the choices are [...,K]. Weights without an axis E are one expert."""
    x_NM, weight_NK, expert_NK = (a.reshape(-1, a.shape[-1]) for a in (x, weight, expert))
    weights = jax.tree.map(lambda w: w.astype(jnp.float32), weights)
    inputs, labels = (weights, x_NM, weight_NK.astype(jnp.float32)), (expert_NK.astype(jnp.int32),)
    y_NM = with_backward(reference, native.forward, native.backward, inputs, labels)
    return y_NM.reshape(x.shape)


def reference(
    weights: Weights, x_NM: jax.Array, weight_NK: jax.Array, expert_NK: jax.Array
) -> jax.Array:
    """Every expert serves every token."""
    weights = jax.tree.map(lambda w: w.reshape(-1, *w.shape[-2:]).astype(x_NM.dtype), weights)
    y_ENM = feed_forward(jnp.matmul, weights, x_NM)
    chosen_NKE = jax.nn.one_hot(expert_NK, len(y_ENM))
    return jnp.einsum("NK,NKE,ENM->NM", weight_NK, chosen_NKE, y_ENM).astype(x_NM.dtype)
