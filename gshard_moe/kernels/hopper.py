"""Grouped products in bfloat16 on NVIDIA's H100 and H200, in Pallas's Mosaic GPU.

Each expert's rows are padded to whole tiles, so a tile has one expert and nothing is masked. A
thread block computes one tile, and two share a multiprocessor: one writes while the other sums.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu

from gshard_moe.kernels import fused
from gshard_moe.kernels.choice import HOPPER_TILE as TILE
from gshard_moe.kernels.formula import Weights

_DEPTH = 64  # of one step of a sum
_STAGES = 3  # steps whose operands are in shared memory at once
_SWIZZLED = gpu.TilingTransform((8, 64)), gpu.SwizzleTransform(128)  # as tensor cores read it


def experts(weights: Weights, x_RM: jax.Array, count_E: jax.Array) -> jax.Array:
    def whole_tiles(a: jax.Array) -> jax.Array:
        return jnp.pad(a, [(0, 0), *((0, -size % TILE) for size in a.shape[1:])])

    y_RM = fused.experts(PRODUCTS, jax.tree.map(whole_tiles, weights), whole_tiles(x_RM), count_E)
    return y_RM[:, : x_RM.shape[1]]


def _rows(
    x_RI: jax.Array,
    w_EIO: jax.Array,
    count_E: jax.Array,
    gate_RO: jax.Array | None = None,
    *,
    transposed: bool = False,
    relu: bool = False,
) -> jax.Array:
    (R, inputs), outputs = x_RI.shape, w_EIO.shape[1 if transposed else 2]
    across = outputs // TILE
    expert_T = (jnp.arange(0, R, TILE)[:, None] >= count_E.cumsum()).sum(1, dtype=jnp.int32)

    def body(expert_T: Any, x_RI: Any, w_EIO: Any, *refs: Any) -> None:
        *gate_RO, y_RO = refs
        tile = jax.lax.axis_index("tile")
        i, j = jax.lax.div(tile, across), jax.lax.rem(tile, across)
        e = expert_T[i]
        right = (
            ((TILE, _DEPTH), lambda k: (j, k)) if transposed else ((_DEPTH, TILE), lambda k: (k, j))
        )
        y = _sum_of_products(
            (x_RI, (TILE, _DEPTH), lambda k: (i, k)),
            (w_EIO.at[jnp.minimum(e, len(count_E) - 1)], *right),
            steps=inputs // _DEPTH,
            wanted=e < len(count_E),
            transposed=(False, transposed),
        )
        place = pl.ds(i * TILE, TILE), pl.ds(j * TILE, TILE)
        y = jnp.maximum(y, 0) if relu else y
        _write(y, y_RO.at[place], *(gate.at[place] for gate in gate_RO))

    result = jax.ShapeDtypeStruct((R, outputs), x_RI.dtype)
    gates = [] if gate_RO is None else [gate_RO]
    return _kernel(body, result, R // TILE * across)(expert_T, x_RI, w_EIO, *gates)


def _weights(x_RI: jax.Array, dy_RO: jax.Array, count_E: jax.Array) -> jax.Array:
    down, across = x_RI.shape[1] // TILE, dy_RO.shape[1] // TILE
    steps_E = count_E.astype(jnp.int32) // _DEPTH

    def body(first_E: Any, steps_E: Any, x_RI: Any, dy_RO: Any, dw_EIO: Any) -> None:
        tile = jax.lax.axis_index("tile")
        e, within = jax.lax.div(tile, down * across), jax.lax.rem(tile, down * across)
        i, j = jax.lax.div(within, across), jax.lax.rem(within, across)
        first, steps = first_E[e], steps_E[e]
        dw = _sum_of_products(
            (x_RI, (_DEPTH, TILE), lambda k: (first + k, i)),
            (dy_RO, (_DEPTH, TILE), lambda k: (first + k, j)),
            steps=steps,
            wanted=steps > 0,
            transposed=(True, False),
        )
        _write(dw, dw_EIO.at[e, pl.ds(i * TILE, TILE), pl.ds(j * TILE, TILE)])

    result = jax.ShapeDtypeStruct((len(count_E), x_RI.shape[1], dy_RO.shape[1]), x_RI.dtype)
    kernel = _kernel(body, result, len(count_E) * down * across)
    return kernel(steps_E.cumsum() - steps_E, steps_E, x_RI, dy_RO)


PRODUCTS = fused.Products(_rows, _weights)

# A matrix in global memory, the shape of its blocks, and the block that each step reads.
_Operand = tuple[Any, tuple[int, int], Callable[[Any], Any]]


def _sum_of_products(
    left: _Operand, right: _Operand, steps: Any, wanted: Any, transposed: tuple[bool, bool]
) -> jax.Array:
    """One tile in float32; zeros unless it is `wanted`."""
    specs = [
        gpu.BlockSpec(shape, block, transforms=_SWIZZLED, delay_release=1)
        for _, shape, block in (left, right)
    ]

    def accumulate(total: Any) -> jax.Array:
        def step(_: Any, *blocks: Any) -> None:
            pairs = zip(blocks, transposed, strict=True)
            gpu.wgmma(total, *(b.transpose((1, 0)) if flip else b for b, flip in pairs))
            gpu.wgmma_wait(1)

        run = gpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES)
        pl.when(wanted)(functools.partial(run, left[0], right[0]))
        return total[...]

    return pl.run_scoped(accumulate, gpu.ACC((TILE, TILE), jnp.float32))


def _write(tile: jax.Array, place: Any, gate: Any = None) -> None:
    """Through shared memory, from which the copy engine writes whole lines."""

    def through(staged: Any, arrived: Any) -> None:
        value = tile.astype(place.dtype)
        if gate is not None:
            gpu.copy_gmem_to_smem(gate, staged, arrived)
            gpu.barrier_wait(arrived)
            value = jnp.where(staged[...] > 0, value, 0)
        staged[...] = value
        gpu.commit_smem()
        gpu.copy_smem_to_gmem(staged, place)
        gpu.wait_smem_to_gmem(0)

    staged = gpu.SMEM((TILE, TILE), place.dtype, transforms=_SWIZZLED)
    pl.run_scoped(through, staged, gpu.Barrier())


def _kernel(body: Callable[..., None], result: jax.ShapeDtypeStruct, tiles: int) -> Any:
    return gpu.kernel(body, out_type=result, grid=(tiles,), grid_names=("tile",))
