"""A stack of blocks, scanned so that compile time does not grow with depth."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from gshard_moe.config import ModelConfig
from gshard_moe.layers.attention import KeyValue
from gshard_moe.layers.block import KEYS_PER_BLOCK, Block, BlockCache, Context, norm
from gshard_moe.layers.noise import dropout, split_rows
from gshard_moe.routing import RouterStats
from gshard_moe.sharding import constrain


def scan(function: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any) -> tuple[Any, Any]:
    """`jax.lax.scan`, but without a loop for one iteration, whose buffers would cost copies."""
    if len(jax.tree.leaves(xs)[0]) > 1:
        return jax.lax.scan(function, carry, xs)
    carry, ys = function(carry, jax.tree.map(lambda x: x.reshape(x.shape[1:]), xs))
    return carry, jax.tree.map(lambda y: y[None], ys)


class Repeat(nnx.Module):
    """A period of blocks that runs `count` times. Its weights have a leading axis of that size."""

    def __init__(
        self, config: ModelConfig, sparse: list[bool], count: int, cross: bool, rngs: nnx.Rngs
    ) -> None:
        def period(key: jax.Array) -> nnx.List:
            rngs = nnx.Rngs(key)
            return nnx.List([Block(config, cross=cross, sparse=s, rngs=rngs) for s in sparse])

        self.count = count
        self.remat = config.remat
        self.blocks = nnx.vmap(period)(jax.random.split(rngs.params(), count))

    def __call__(
        self, x_BLM: jax.Array, context: Context, key_B: jax.Array | None
    ) -> tuple[jax.Array, list[RouterStats]]:
        graph, state = nnx.split(self.blocks)
        shape = (self.count, len(self.blocks), KEYS_PER_BLOCK)

        def period(x_BLM: jax.Array, inputs: Any) -> tuple[jax.Array, list[RouterStats]]:
            state, keys = inputs
            found = []
            for i, block in enumerate(nnx.merge(graph, state)):
                x_BLM, stats, _ = block(x_BLM, context, None if keys is None else keys[i])
                found += [stats] if stats else []
            return constrain(x_BLM, "batch", "length", "embed"), found

        keys = None if key_B is None else split_rows(key_B, shape)
        return scan(jax.checkpoint(period) if self.remat else period, x_BLM, (state, keys))

    def unstack(self) -> list[Block]:
        graph, state = nnx.split(self.blocks)
        slices = (jax.tree.map(operator.itemgetter(i), state) for i in range(self.count))
        return [block for part in slices for block in nnx.merge(graph, part)]


class Stack(nnx.Module):
    """`layers` blocks, with experts in every `moe_every`-th, and a final norm."""

    def __init__(self, config: ModelConfig, layers: int, *, cross: bool, rngs: nnx.Rngs) -> None:
        periods, rest = divmod(layers, config.moe_every)
        plan = [([False] * (config.moe_every - 1) + [True], periods), ([False], rest)]
        self.dropout = config.dropout
        self.repeats = nnx.List([Repeat(config, s, n, cross, rngs) for s, n in plan if n])
        self.norm = norm(config, rngs)

    def __call__(
        self, x_BLM: jax.Array, context: Context, key_B: jax.Array | None
    ) -> tuple[jax.Array, RouterStats | None]:
        """Trains if given keys. The statistics have one entry for each MoE layer."""
        count = len(self.repeats) + 1
        input_key, *keys = [None] * count if key_B is None else split_rows(key_B, (count,))
        x_BLM, found = dropout(x_BLM, self.dropout, input_key), []
        for repeat, key in zip(self.repeats, keys, strict=True):
            x_BLM, stats = repeat(x_BLM, context, key)
            found += stats
        return self.norm(x_BLM), found[0] if found else None

    def rebalance(self, stats: RouterStats) -> None:
        """`MoE.rebalance` for all its layers, which are one stacked module."""
        self.repeats[0].blocks[-1].feed_forward.rebalance(stats)


class CachedStack:
    """A stack that decodes a few positions at a time.

    Its blocks are unstacked once, as a scan would copy weights and caches at every step.
    """

    def __init__(self, stack: Stack) -> None:
        self.blocks = [block for repeat in stack.repeats for block in repeat.unstack()]
        self.norm = stack.norm

    def empty_cache(self, memory_BTM: jax.Array, positions: int) -> list[BlockCache]:
        def cache(block: Block) -> BlockCache:
            assert block.cross
            memory = block.cross.key_value(memory_BTM)
            B, N, _, D = memory.value_BNTD.shape
            zeros = jnp.zeros((B, N, positions, D), memory_BTM.dtype)
            zeros = constrain(zeros, "batch", "heads", None, None)
            return BlockCache(KeyValue(zeros.mT, zeros), memory, jnp.int32(0))

        return [cache(block) for block in self.blocks]

    def __call__(
        self, x_BLM: jax.Array, context: Context, caches: list[BlockCache]
    ) -> tuple[jax.Array, list[BlockCache]]:
        updated = []
        for block, cache in zip(self.blocks, caches, strict=True):
            x_BLM, _, new = block(x_BLM, context, cache=cache)
            assert new
            updated.append(new)
        return self.norm(x_BLM), updated
