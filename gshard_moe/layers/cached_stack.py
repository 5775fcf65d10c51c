"""A decoder that takes one position at a time."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from gshard_moe.kernels.cache import View
from gshard_moe.layers.block import Block, BlockCache, Context
from gshard_moe.layers.stack import Stack
from gshard_moe.routing import Languages
from gshard_moe.sharding.layout import in_part

# So that blocks of one kind are traced once.
_read, _step = jax.jit(Block.read), jax.jit(Block.step)


class CachedStack(nnx.Module):
    """Its blocks are unstacked once, as a scan would copy weights and caches at every step."""

    def __init__(self, stack: Stack) -> None:
        self.blocks = nnx.List([block for repeat in stack.repeats for block in repeat.unstack()])
        self.norm, self.positions = stack.norm, stack.positions

    def empty_cache(
        self, slots: int, places: int, source_length: int, dtype: DTypeLike
    ) -> list[BlockCache]:
        """Without an encoder, `source_length` more places hold the prompt."""
        places += 0 if self.blocks[0].cross else source_length
        with in_part("decoder"):
            return [
                BlockCache(
                    block.attention.empty_cache(slots, places, dtype),
                    block.cross.empty_cache(slots, source_length, dtype) if block.cross else None,
                )
                for block in self.blocks
            ]

    def remember(
        self,
        caches: list[BlockCache],
        memory_RLM: jax.Array,
        slot_RL: jax.Array,
        position_RL: jax.Array,
    ) -> list[BlockCache]:
        """Puts the keys and values of each encoded token in its slot, once for all beams."""
        updated = []
        with in_part("decoder"):
            for block, cache in zip(self.blocks, caches, strict=True):
                assert block.cross and cache.memory
                new = block.cross.key_value(memory_RLM).by_position()
                updated.append(cache._replace(memory=cache.memory.fill(*new, slot_RL, position_RL)))
        return updated

    def read(
        self,
        caches: list[BlockCache],
        x_RLM: jax.Array,
        context: Context,
        slot_RL: jax.Array,
        shared: jax.Array,
    ) -> list[BlockCache]:
        """Reads prompts in one pass. The first `shared` tokens of a row begin all of them."""
        if self.positions:
            bias_RNLT = jax.vmap(self.positions)(context.position_BL, context.position_BL)
            context = context._replace(bias_NLT=bias_RNLT)
        updated = []
        with in_part("decoder"):
            for block, cache in zip(self.blocks, caches, strict=True):
                x_RLM, key, value = _read(block, x_RLM, context)
                own = cache.own.fill(key, value, slot_RL, context.position_BL).share(shared)
                updated.append(cache._replace(own=own))
        return updated

    def __call__(
        self,
        x_BKM: jax.Array,
        caches: list[BlockCache],
        own: View,
        real_BL: jax.Array | None,
        languages: Languages | None,
    ) -> tuple[jax.Array, list[BlockCache]]:
        """`real_BL` marks the tokens of each slot's source, if an encoder has read it."""
        if self.positions:
            key_T = -jnp.arange(own.prompt_places + own.beam_BKT.shape[2])
            own = own._replace(bias_NT=self.positions(jnp.zeros(1, int), key_T)[:, 0])
        memory = None if real_BL is None else View(jnp.where(real_BL, 0, -1)[:, None], own.live_BK)
        updated = []
        with in_part("decoder"):
            for block, cache in zip(self.blocks, caches, strict=True):
                x_BKM, cache = _step(block, x_BKM, cache, own, memory, languages)
                updated.append(cache)
        return self.norm(x_BKM) if self.norm else x_BKM, updated
