"""Weights as 8-bit integers, with one scale for each output of their product."""

import dataclasses
from types import EllipsisType

import jax
import jax.numpy as jnp

_LARGEST = 127


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    integers: jax.Array
    scale: jax.Array  # of size 1 on the axis that the product sums over

    def restored(self) -> jax.Array:
        """Quantizing these values again gives the same integers and scales."""
        return self.integers * self.scale

    @property
    def shape(self) -> tuple[int, ...]:
        return self.integers.shape

    def __getitem__(self, index: EllipsisType) -> jax.Array:
        """Lets a layer read it as it reads a parameter."""
        return self.restored()


def quantize(w: jax.Array, summed_axis: int) -> Quantized:
    scale = jnp.abs(w).max(summed_axis, keepdims=True) / _LARGEST
    # With bits to spare, the largest restored value is exact, and so gives this scale again.
    scale = jax.lax.reduce_precision(scale, exponent_bits=8, mantissa_bits=15)
    integers = jnp.round(w / jnp.where(scale > 0, scale, 1))
    return Quantized(integers.astype(jnp.int8), scale)
