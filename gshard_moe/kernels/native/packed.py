"""Weights in the order in which `packed.h` reads them, so that decoding packs them only once."""

import dataclasses
from types import EllipsisType
from typing import Any, Self

import jax
import jax.numpy as jnp

from gshard_moe.kernels.native import library
from gshard_moe.kernels.quantization import quantize

_SPARSE_VECTORS = 8  # of columns, which `sparse.h` reads at a time


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Stands for a matrix [I,O] in the native products. Any leading axes are on all its arrays."""

    panels: jax.Array  # [panel, word, column, part of the word]
    sizes: tuple[int, int] = dataclasses.field(metadata={"static": True})
    scale_O: jax.Array | None = None
    total_O: jax.Array | None = None  # the sum of each column's integers
    live_R: jax.Array | None = None  # the rows that a dense product computes; others give zeros
    # Whether int8 products keep each row's few largest activations exact.
    outliers: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.panels.shape[:-4], *self.sizes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: EllipsisType) -> Self:
        """Lets a layer read it as it reads a parameter."""
        return self


def pack(w_IO: jax.Array, precision: str, outliers: bool = False) -> Packed:
    lanes, columns = library.sizes()
    *stack, inputs, outputs = w_IO.shape
    parts = 4 // jnp.dtype(precision).itemsize
    apart = lanes if precision == "int8" else 1
    padding = [(0, -inputs % (parts * apart)), (0, -outputs % (_SPARSE_VECTORS * lanes))]
    w_IO = jnp.pad(w_IO, [(0, 0)] * len(stack) + padding)
    scale_O = total_O = None
    if precision == "int8":
        quantized = quantize(w_IO, -2)
        w_IO = quantized.integers
        scale_O, total_O = quantized.scale[..., 0, :], w_IO.sum(-2, dtype=jnp.float32)
    count = w_IO.shape[-1] // columns
    cut = w_IO.astype(precision).reshape(*stack, -1, parts, apart, count, columns)
    panels = jnp.einsum("...rsapc->...pracs", cut).reshape(*stack, count, -1, columns, parts)
    return Packed(panels, (inputs, outputs), scale_O, total_O, outliers=outliers)


def for_rows(tree: Any, live: jax.Array) -> Any:
    """`tree`, with packed weights that skip the rows of a product where `live` is false."""

    def bound(w: Any) -> Any:
        if not isinstance(w, Packed):
            return w
        live_R = jnp.broadcast_to(live.ravel(), (*w.shape[:-2], live.size))
        return dataclasses.replace(w, live_R=live_R)

    return jax.tree.map(bound, tree, is_leaf=lambda w: isinstance(w, Packed))


def packed_product(x_RI: jax.Array, w: Packed, count_E: jax.Array, relu: bool) -> jax.Array:
    R = len(x_RI)
    if w.live_R is None or len(w) > 1:  # experts are given only rows that they need to compute
        live_R = jnp.ones(R, bool)
    else:
        live_R = jnp.pad(w.live_R[0], (0, R - w.live_R.size))  # a shared expert has whole groups
    inputs = [w.panels, x_RI, count_E.astype(jnp.int32), live_R]
    name = "packed_product"
    if w.scale_O is not None and w.total_O is not None:
        name, inputs = "packed_product_int8", [*inputs, w.scale_O, w.total_O]
    result = jax.ShapeDtypeStruct((R, w.sizes[1]), jnp.float32)
    return library.call(name, result, *inputs, relu=relu, outliers=w.outliers)
