"""A stack of blocks, scanned so that compile time does not grow with depth."""

import operator
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx

from gshard_moe.config import ModelConfig
from gshard_moe.kernels import choice
from gshard_moe.layers.block import KEYS_PER_BLOCK, Block, Context
from gshard_moe.layers.noise import dropout, split_rows
from gshard_moe.layers.norm import Norm
from gshard_moe.layers.pipeline import pipeline
from gshard_moe.layers.positions import RelativePositions
from gshard_moe.routing import RouterStats
from gshard_moe.routing.stacks import stack_config
from gshard_moe.sharding.layout import constrain, in_part, shard_count

# The names of what each `model.remat` keeps for the backward pass, besides a period's input.
_KEPT = {True: (), "exchanges": ("exchange",), "products": ("exchange", "product")}

_Bias = Callable[[jax.Array], jax.Array | None]  # of relative positions, given some rows' positions


def scan(function: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any) -> tuple[Any, Any]:
    """`jax.lax.scan`, but without a loop for a few iterations, whose buffers would cost copies."""
    count = len(jax.tree.leaves(xs)[0])
    if count > choice.unrolled_layers():
        return jax.lax.scan(function, carry, xs)
    leaves, structure = jax.tree.flatten(xs)
    ys = []
    # The gradient of `unstack` is one stack, where that of indexing is a sum of padded copies.
    for own in zip(*map(jnp.unstack, leaves), strict=True):
        carry, y = function(carry, jax.tree.unflatten(structure, own))
        ys.append(y)
    return carry, jax.tree.map(lambda *parts: jnp.stack(parts), *ys)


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
        self.group_size = config.routing.group_size if config.num_experts > 1 else 1
        self.blocks = nnx.vmap(period)(jax.random.split(rngs.params(), count))

    def __call__(
        self, x_BLM: jax.Array, context: Context, key_B: jax.Array | None, bias: _Bias
    ) -> tuple[jax.Array, list[RouterStats]]:
        graph, state = nnx.split(self.blocks)

        def period(x_BLM: jax.Array, rows: Any, state: Any, number: jax.Array) -> Any:
            (context, key_B2), found, keys = rows, [], None
            context = context._replace(bias_NLT=bias(context.position_BL))
            if key_B is not None:
                own_B = jax.random.wrap_key_data(key_B2, impl=jax.random.key_impl(key_B))
                keys = split_rows(own_B, (self.count, len(self.blocks), KEYS_PER_BLOCK))[number]
            for i, block in enumerate(nnx.merge(graph, state)):
                x_BLM, stats = block(x_BLM, context, None if keys is None else keys[i])
                found += [stats] if stats else []
            return constrain(x_BLM, "batch", "length", "embed"), found

        run = period
        if self.remat:
            policy = jax.checkpoint_policies.save_only_these_names(*_KEPT[self.remat])
            run = jax.checkpoint(period, policy=policy)
        rows = context, None if key_B is None else jax.random.key_data(key_B)
        if key_B is not None and shard_count("layer") > 1:
            return pipeline(run, x_BLM, rows, state, max(self.group_size // x_BLM.shape[1], 1))
        return scan(lambda x, own: run(x, rows, *own), x_BLM, (state, jnp.arange(self.count)))

    def one_by_one(self) -> list[Self]:
        """Each period as a repeat of its own, whose weights need no copy to be read."""
        graph, state = nnx.split(self)
        parts = (operator.itemgetter(slice(i, i + 1)) for i in range(self.count))
        repeats = [nnx.merge(graph, jax.tree.map(part, state)) for part in parts]
        for repeat in repeats:
            repeat.count = 1
        return repeats

    def unstack(self) -> list[Block]:
        graph, state = nnx.split(self.blocks)
        slices = (jax.tree.map(operator.itemgetter(i), state) for i in range(self.count))
        return [block for part in slices for block in nnx.merge(graph, part)]


class Stack(nnx.Module):
    """The encoder or the decoder: blocks, with experts in every `moe_every`-th, and a norm."""

    def __init__(
        self,
        config: ModelConfig,
        part: Literal["encoder", "decoder"],
        *,
        cross: bool,
        rngs: nnx.Rngs,
    ) -> None:
        config = stack_config(config, part)
        layers = config.encoder_layers if part == "encoder" else config.decoder_layers
        periods, rest = divmod(layers, config.moe_every)
        plan = [([False] * (config.moe_every - 1) + [True], periods), ([False], rest)]
        self.part, self.dropout = part, config.dropout
        self.repeats = nnx.List([Repeat(config, s, n, cross, rngs) for s, n in plan if n])
        self.norm = Norm(config) if config.switches.norm_first else None
        is_relative = config.switches.positions == "relative"
        self.positions = RelativePositions(config, part == "decoder") if is_relative else None

    def __call__(
        self, x_BLM: jax.Array, context: Context, key_B: jax.Array | None
    ) -> tuple[jax.Array, RouterStats | None]:
        """Trains if given keys. The statistics have one entry for each MoE layer."""
        count = len(self.repeats) + 1
        input_key, *keys = [None] * count if key_B is None else split_rows(key_B, (count,))
        bias = self._bias(context)
        with in_part(self.part):
            x_BLM, found = constrain(x_BLM, "batch", "length", "embed"), []
            x_BLM = dropout(x_BLM, self.dropout, input_key)
            for repeat, key in zip(self.repeats, keys, strict=True):
                x_BLM, stats = repeat(x_BLM, context, key, bias)
                found += stats
        return self.norm(x_BLM) if self.norm else x_BLM, found[0] if found else None

    def _bias(self, context: Context) -> _Bias:
        if not (positions := self.positions):
            return lambda _: None
        if self.part == "decoder" and context.memory_BTM is None:  # whose rows may share a start
            return lambda position_BL: jax.vmap(positions)(position_BL, position_BL)
        place_L = jnp.arange(context.position_BL.shape[1])
        bias_NLT = positions(place_L, place_L)  # the same for all rows, as a sentence is unbroken
        return lambda _: bias_NLT

    def rebalance(self, stats: RouterStats) -> None:
        """`MoE.rebalance` for all its layers, which are one stacked module."""
        self.repeats[0].blocks[-1].feed_forward.rebalance(stats)
