"""The product of activations with a weight, or with one weight for each expert."""

import math

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from gshard_moe.kernels import choice, fused
from gshard_moe.kernels.low_rank import with_adapter
from gshard_moe.kernels.native.products import as_one_expert
from gshard_moe.sharding.layout import shard_count


def operand(w: jax.Array, x: jax.Array) -> jax.Array:
    """A weight, to multiply `x`. The native kernels round it as they read it, and save a pass."""
    return w if choice.products(x.dtype) == "native" else w.astype(x.dtype)


def linear(x: jax.Array, w_IO: jax.Array) -> jax.Array:
    """`x @ w` in the dtype of `x`."""
    return with_adapter(_linear, x, w_IO)


def _linear(x: jax.Array, w_IO: jax.Array) -> jax.Array:
    form = choice.products(x.dtype)
    if form == "native":
        return as_one_expert(fused.product, w_IO, x)
    product = cpu_linear if form == "xla_cpu" and x.dtype == jnp.bfloat16 else jnp.matmul
    if shard_count("length") > 1:  # two split dimensions cannot become one
        return checkpoint_name(product(x, w_IO.astype(x.dtype)), "product")
    # As one flat matrix, `x` needs no transposing for `dw`.
    y_NO = product(x.reshape(math.prod(x.shape[:-1]), -1), w_IO.astype(x.dtype))
    return checkpoint_name(y_NO.reshape(*x.shape[:-1], -1), "product")


def exact_linear(x: jax.Array, w_IO: jax.Array) -> jax.Array:
    """`x @ w` in float32, which a router needs."""
    if choice.products(x.dtype) == "native":
        return linear(x, w_IO) if x.dtype == jnp.float32 else _widened(x, w_IO)
    return jnp.matmul(x, w_IO, precision="highest")


@jax.custom_vjp
def _widened(x: jax.Array, w_IO: jax.Array) -> jax.Array:
    """Its gradients decide no route, and so are rounded as all others are."""
    return linear(x.astype(jnp.float32), w_IO)


_widened.defvjp(
    lambda x, w_IO: (_widened(x, w_IO), (x, w_IO)),
    lambda saved, dy: jax.vjp(linear, *saved)[1](dy.astype(saved[0].dtype)),
)


def expert_linear(x_EGCI: jax.Array, w_EIO: jax.Array) -> jax.Array:
    product = reference if choice.products(x_EGCI.dtype) == "reference" else cpu_expert_linear
    return checkpoint_name(product(x_EGCI, w_EIO.astype(x_EGCI.dtype)), "product")


def reference(x_EGCI: jax.Array, w_EIO: jax.Array) -> jax.Array:
    return jnp.einsum("EGCI,EIO->EGCO", x_EGCI, w_EIO)


def _cpu_einsum(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """XLA uses a processor's bfloat16 instructions only for a result in float32."""
    wide = jnp.promote_types(left.dtype, jnp.float32)
    return jnp.einsum(subscripts, left, right, preferred_element_type=wide).astype(left.dtype)


@jax.custom_vjp
def cpu_linear(x: jax.Array, w_IO: jax.Array) -> jax.Array:
    return _cpu_einsum("...I,IO->...O", x, w_IO)


def _linear_backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, ...]:
    x, w_IO = saved
    return _cpu_einsum("...O,IO->...I", dy, w_IO), jnp.einsum("...I,...O->IO", x, dy)


cpu_linear.defvjp(lambda x, w: (cpu_linear(x, w), (x, w)), _linear_backward)


@jax.custom_vjp
def cpu_expert_linear(x_EGCI: jax.Array, w_EIO: jax.Array) -> jax.Array:
    return _cpu_einsum("EGCI,EIO->EGCO", x_EGCI, w_EIO)


def _backward(saved: tuple[jax.Array, jax.Array], dy_EGCO: jax.Array) -> tuple[jax.Array, ...]:
    x_EGCI, w_EIO = saved
    (_, G, C, inputs), outputs = x_EGCI.shape, dy_EGCO.shape[-1]
    # A CPU copies the left operand to transpose it. If that is large, transpose the result.
    if inputs > outputs and 4 * outputs <= G * C:
        dw_EIO = jax.lax.optimization_barrier(_outer(dy_EGCO, x_EGCI)).mT
    else:
        dw_EIO = _outer(x_EGCI, dy_EGCO)
    return _cpu_einsum("EGCO,EIO->EGCI", dy_EGCO, w_EIO), dw_EIO


def _outer(left_EGCA: jax.Array, right_EGCB: jax.Array) -> jax.Array:
    return jax.lax.dot_general(left_EGCA, right_EGCB, (((1, 2), (1, 2)), ((0,), (0,))))


cpu_expert_linear.defvjp(lambda x, w: (cpu_expert_linear(x, w), (x, w)), _backward)
