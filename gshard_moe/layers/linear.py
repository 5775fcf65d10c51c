"""The product of activations with a weight, or with one weight for each expert."""

import math

import jax
import jax.numpy as jnp

from gshard_moe.sharding.layout import shard_count


def linear(x: jax.Array, w_IO: jax.Array) -> jax.Array:
    """`x @ w` in the dtype of `x`. As one flat matrix, `x` needs no transposing for `dw`."""
    if shard_count("length") > 1:  # two split dimensions cannot become one
        return x @ w_IO.astype(x.dtype)
    y_NO = x.reshape(math.prod(x.shape[:-1]), -1) @ w_IO.astype(x.dtype)
    return y_NO.reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def expert_linear(x_EGCI: jax.Array, w_EIO: jax.Array) -> jax.Array:
    return jnp.einsum("EGCI,EIO->EGCO", x_EGCI, w_EIO)


def _backward(saved: tuple[jax.Array, jax.Array], dy_EGCO: jax.Array) -> tuple[jax.Array, ...]:
    x_EGCI, w_EIO = saved
    (_, G, C, inputs), outputs = x_EGCI.shape, dy_EGCO.shape[-1]
    # A CPU copies the left operand to transpose it. If that is large, transpose the result.
    if inputs > outputs and 4 * outputs <= G * C:
        dw_EIO = jax.lax.optimization_barrier(_outer(dy_EGCO, x_EGCI)).mT
    else:
        dw_EIO = _outer(x_EGCI, dy_EGCO)
    return jnp.einsum("EGCO,EIO->EGCI", dy_EGCO, w_EIO), dw_EIO


def _outer(left_EGCA: jax.Array, right_EGCB: jax.Array) -> jax.Array:
    return jax.lax.dot_general(left_EGCA, right_EGCB, (((1, 2), (1, 2)), ((0,), (0,))))


expert_linear.defvjp(lambda x, w: (expert_linear(x, w), (x, w)), _backward)


@jax.custom_jvp
def relu(x: jax.Array) -> jax.Array:
    """Its gradient reads the output, which the next product keeps anyway, and not the input."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda dx, y, _: jnp.where(y > 0, dx, 0))
