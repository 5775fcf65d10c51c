"""The mixture-of-experts layer."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from gshard_moe.config import RoutingConfig
from gshard_moe.errors import UserError
from gshard_moe.kernels import choice
from gshard_moe.kernels.grouped import grouped_experts
from gshard_moe.kernels.products import exact_linear
from gshard_moe.layers import noise
from gshard_moe.layers.exchange import serve_slots
from gshard_moe.layers.feed_forward import Activation, FeedForward, Matrices
from gshard_moe.layers.weights import weight
from gshard_moe.routing import RouterStats, expert_capacity, topk_gating
from gshard_moe.routing.dispatch.dropless import serve_all
from gshard_moe.sharding import constrain
from gshard_moe.sharding.layout import shard_count


class RouterBias(nnx.Variable):
    """No `Param`, as `MoE.rebalance` moves it and gradients do not."""


class MoE(Matrices):
    """Feed-forward experts behind a top-k gate, for any model, with or without a mesh.

    >>> layer = MoE(512, 2048, num_experts=8, rngs=nnx.Rngs(0))
    >>> y, stats = layer(x, train=True, key=key)
    >>> loss = task_loss(x + y) + 0.01 * stats.balance_loss
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        num_experts: int,
        *,
        routing: RoutingConfig | None = None,
        activation: Activation = "relu",
        shared_experts: int = 0,
        rngs: nnx.Rngs,
    ) -> None:
        self.routing = config = routing or RoutingConfig()
        if num_experts < (least := max(2, config.top_k)):
            raise UserError(f"This gate needs at least {least} experts; got {num_experts}.")
        self.wg = weight(rngs, (width, num_experts), ("weight_embed", None), fan_in=width)
        super().__init__(width, hidden, activation, rngs, num_experts)
        self.shared = (
            FeedForward(width, shared_experts * hidden, activation, rngs)
            if shared_experts
            else None
        )
        self.bias = (
            RouterBias(jnp.zeros(num_experts), logical_axes=(None,))
            if config.balance == "bias"
            else None
        )

    def __call__(
        self,
        x: jax.Array,
        padding: jax.Array | None = None,
        *,
        train: bool = False,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, RouterStats]:
        """The experts' output, without the residual, and the router's losses and counts.

        Args:
          x: [..., M]. The experts compute in its dtype, and the router in float32.
          padding: [...], true where padded.
          train: applies the capacity, the random second expert and output masking. Otherwise the
            layer is deterministic and, unless `eval_capacity_factor` is set, drops nothing.
          key: for what is random in training: one key, or one for each row of `x`.
        """
        config, E, K = self.routing, self.wg.shape[1], self.routing.top_k
        factor = config.capacity_factor if train else config.eval_capacity_factor
        tokens = math.prod(x.shape[:-1])
        shards = math.lcm(shard_count("group"), shard_count("expert_group"))
        # Without a capacity or a loss, groups change no result, so they may follow the mesh.
        free = factor is None and not train
        S = min(config.group_size, math.ceil(tokens / shards) if free else tokens)
        G = math.ceil(tokens / (S * shards)) * shards

        def grouped(a: jax.Array, fill: float, *axes: str | None) -> jax.Array:
            rest = a.shape[x.ndim - 1 :]
            extra = [(0, G * S - tokens), *[(0, 0)] * len(rest)]
            a = jnp.pad(a.reshape(tokens, *rest), extra, constant_values=fill)
            return constrain(a.reshape(G, S, *rest), "group", None, *axes)

        padding_GS = grouped(jnp.zeros(x.shape[:-1], bool) if padding is None else padding, True)
        x_GSM = jnp.where(padding_GS[..., None], 0, grouped(x, 0, "embed"))  # padding may hold NaN
        skips = K - 1 if train and config.second_expert == "random" else 0
        masks = K if train and config.output_masking else 0
        draws = grouped(_draws(key, (*x.shape[:-1], skips + masks)), 0, None)
        C = expert_capacity(factor, S, E, K) if factor else S
        routing = topk_gating(
            exact_linear(x_GSM, self.wg[...]),
            C,
            k=K,
            padding=padding_GS,
            normalize=config.normalize,
            priority=config.priority if factor else "position",
            bias=None if self.bias is None else self.bias[...],
            second_expert="random" if skips else "all",
            threshold=config.threshold,
            uniform=draws[..., :skips],
        )
        if masks:
            scale_GSK = (draws[..., skips:] >= config.output_masking) / (1 - config.output_masking)
            routing = routing._replace(weight=routing.weight * scale_GSK)

        method = choice.dispatch(config.dispatch, x.dtype) if factor else "sorted"
        if method == "sorted":
            y_GSM = serve_all(grouped_experts, self.matrices(x), x_GSM, routing)
        else:
            y_GSM = serve_slots(method, C, self.matrices(x), x_GSM, routing)
        if self.shared:
            y_GSM += self.shared(x_GSM, ("group", None))
        return y_GSM.reshape(G * S, -1)[:tokens].reshape(x.shape), routing.stats

    def rebalance(self, stats: RouterStats) -> None:
        """With `balance="bias"`, call this after each step: it favours the less loaded experts."""
        if self.bias is not None:
            excess = stats.load * stats.load.shape[-1] - stats.tried[..., None]
            self.bias[...] -= self.routing.bias_rate * jnp.sign(excess)


def _draws(key: jax.Array | None, shape: tuple[int, ...]) -> jax.Array:
    if not shape[-1]:
        return jnp.zeros(shape)
    if key is None:
        raise UserError("Training with second_expert='random' or output_masking needs a key.")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    return noise.uniform(key if key.ndim else noise.row_keys(key, jnp.arange(shape[0])), shape)
