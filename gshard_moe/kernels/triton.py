"""Grouped products on NVIDIA's GPUs from Ampere on, in Pallas's Triton backend.

A thread block computes one tile, which has one expert. Masks cut a tile at the end of its expert's
rows and at the edges of the matrices, so nothing is padded in memory. T counts tiles of rows.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as gpu

from gshard_moe.kernels import fused

_SMALLEST, _LARGEST = 16, 128  # sides of a tile; tensor cores take none below 16
# Of one step of a sum. Three steps' operands take up to 96 KiB, and an L4 allows 99.
_DEPTH_BYTES, _STAGES = 128, 3


class _Span(NamedTuple):
    """`size` places along an axis, of which those from `end` on are masked."""

    start: Any
    size: int
    end: Any


def _rows(
    x_RI: jax.Array,
    w_EIO: jax.Array,
    count_E: jax.Array,
    gate_RO: jax.Array | None = None,
    *,
    transposed: bool = False,
    relu: bool = False,
) -> jax.Array:
    (R, inputs), E = x_RI.shape, len(count_E)
    outputs = w_EIO.shape[1 if transposed else 2]
    # Where each expert has few rows, as in decoding, tall tiles would mostly multiply zeros.
    height, width = _side(2 * R // E), _side(outputs)
    depth, across = _depth(inputs, x_RI), pl.cdiv(outputs, width)
    tiles = _tiles(count_E, R, height)

    def body(expert_T: Any, start_T: Any, end_T: Any, x_RI: Any, w_EIO: Any, *refs: Any) -> None:
        *gate_RO, y_RO = refs
        i, j = jax.lax.div(pl.program_id(0), across), jax.lax.rem(pl.program_id(0), across)
        e = expert_T[i]
        rows, columns = _Span(start_T[i], height, end_T[i]), _Span(j * width, width, outputs)

        def term(k: jax.Array) -> jax.Array:
            summed = _Span(k * depth, depth, inputs)
            if transposed:
                return _dot(_read(x_RI, rows, summed), _read(w_EIO, e, columns, summed).T)
            return _dot(_read(x_RI, rows, summed), _read(w_EIO, e, summed, columns))

        y = _sum(term, (e < E).astype(jnp.int32) * pl.cdiv(inputs, depth), (height, width))
        if relu:
            y = jnp.where(y < 0, 0, y)  # Triton's maximum would hide a NaN
        if gate_RO:
            y = jnp.where(_read(gate_RO[0], rows, columns) > 0, y, 0)
        _write(y, y_RO, rows, columns)

    result = jax.ShapeDtypeStruct((R, outputs), x_RI.dtype)
    gates = [] if gate_RO is None else [gate_RO]
    kernel = _kernel(body, result, len(tiles[0]) * across, height * width)
    return kernel(*tiles, x_RI, w_EIO.astype(x_RI.dtype), *gates)


def _tiles(count_E: jax.Array, rows: int, height: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each tile's expert, its first row, and the end of that expert's rows.

    The rows after the last expert's belong to expert E. So do the spare tiles, which have no rows.
    """
    E = len(count_E)
    count_F = jnp.append(count_E, rows - count_E.sum()).astype(jnp.int32)
    tiles_F = -(-count_F // height)
    end_F, last_tile_F = count_F.cumsum(), tiles_F.cumsum()
    tile_T = jnp.arange(rows // height + min(E + 1, rows))
    expert_T = (tile_T[:, None] >= last_tile_F[:E]).sum(1, dtype=jnp.int32)
    origin_F = end_F - count_F - (last_tile_F - tiles_F) * height
    return expert_T, origin_F[expert_T] + tile_T * height, end_F[expert_T]


def _weights(x_RI: jax.Array, dy_RO: jax.Array, count_E: jax.Array) -> jax.Array:
    (R, inputs), outputs, E = x_RI.shape, dy_RO.shape[1], len(count_E)
    height, width, depth = _side(inputs), _side(outputs), _depth(R // E, x_RI)
    down, across = pl.cdiv(inputs, height), pl.cdiv(outputs, width)

    def body(start_E: Any, end_E: Any, x_RI: Any, dy_RO: Any, dw_EIO: Any) -> None:
        tile = pl.program_id(0)
        e, within = jax.lax.div(tile, down * across), jax.lax.rem(tile, down * across)
        i, j = jax.lax.div(within, across), jax.lax.rem(within, across)
        start, end = start_E[e], end_E[e]
        rows, columns = _Span(i * height, height, inputs), _Span(j * width, width, outputs)

        def term(k: jax.Array) -> jax.Array:
            summed = _Span(start + k * depth, depth, end)
            return _dot(_read(x_RI, summed, rows).T, _read(dy_RO, summed, columns))

        dw = _sum(term, pl.cdiv(end - start, depth), (height, width))
        _write(dw, dw_EIO, e, rows, columns)

    count_E = count_E.astype(jnp.int32)
    end_E = count_E.cumsum()
    result = jax.ShapeDtypeStruct((E, inputs, outputs), x_RI.dtype)
    kernel = _kernel(body, result, E * down * across, height * width)
    return kernel(end_E - count_E, end_E, x_RI, dy_RO)


PRODUCTS = fused.Products(_rows, _weights)

# In float32, it follows `jax.default_matmul_precision`.
_dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)


def _side(size: int) -> int:
    return min(pl.next_power_of_2(max(size, _SMALLEST)), _LARGEST)


def _depth(size: int, like: jax.Array) -> int:
    return min(_side(size), _DEPTH_BYTES // like.dtype.itemsize)


def _sum(term: Callable[[jax.Array], jax.Array], steps: Any, shape: tuple[int, int]) -> jax.Array:
    zeros = jnp.zeros(shape, jnp.float32)
    return jax.lax.fori_loop(0, steps, lambda k, total: total + term(k), zeros)


def _read(array: Any, *index: Any) -> jax.Array:
    place, mask = _window(array, *index)
    return gpu.load(place, mask=mask, other=0)


def _write(tile: jax.Array, array: Any, *index: Any) -> None:
    place, mask = _window(array, *index)
    gpu.store(place, tile.astype(array.dtype), mask=mask)


def _window(array: Any, *index: Any) -> tuple[Any, jax.Array]:
    """`index` is an expert if the array has that axis, and then the spans of rows and columns."""
    *expert, rows, columns = index
    down, across = (span.start + jnp.arange(span.size) < span.end for span in (rows, columns))
    place = array.at[*expert, pl.ds(rows.start, rows.size), pl.ds(columns.start, columns.size)]
    return place, down[:, None] & across[None, :]


def _kernel(body: Callable[..., None], result: jax.ShapeDtypeStruct, tiles: int, area: int) -> Any:
    warps = 8 if area == _LARGEST**2 else 4  # so that a thread sums at most 64 numbers
    params = gpu.CompilerParams(num_warps=warps, num_stages=_STAGES)
    return pl.pallas_call(body, out_shape=result, grid=(tiles,), compiler_params=params)
