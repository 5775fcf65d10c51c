"""The mixture-of-experts layer."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from gshard_moe.config import RoutingConfig
from gshard_moe.errors import UserError
from gshard_moe.layers import noise
from gshard_moe.layers.grouped import grouped_experts
from gshard_moe.layers.linear import expert_linear, relu
from gshard_moe.layers.weights import weight
from gshard_moe.routing import (
    RouterStats,
    Routing,
    einsum_dispatch,
    expert_capacity,
    index_dispatch,
    top2_gating,
)
from gshard_moe.routing.dropless import serve_all
from gshard_moe.sharding import constrain
from gshard_moe.sharding.layout import shard_count
from gshard_moe.sharding.mesh import target_platform


class MoE(nnx.Module):
    """Feed-forward experts behind a top-2 gate, for any model, with or without a mesh.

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
        rngs: nnx.Rngs,
    ) -> None:
        if num_experts < 2:
            raise UserError(f"Top-2 gating needs at least 2 experts; got {num_experts}.")
        M, H, E = width, hidden, num_experts
        self.routing = routing or RoutingConfig()
        self.wg = weight(rngs, (M, E), ("embed", None), fan_in=M)
        self.wi = weight(rngs, (E, M, H), ("expert", "embed", "mlp"), fan_in=M)
        self.wo = weight(rngs, (E, H, M), ("expert", "mlp", "embed"), fan_in=H)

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
          train: applies the capacity and the random second expert. Otherwise the layer is
            deterministic and, unless `eval_capacity_factor` is set, drops nothing.
          key: for the random second expert: one key, or one for each row of `x`.
        """
        config, E = self.routing, self.wg.shape[1]
        factor = config.capacity_factor if train else config.eval_capacity_factor
        tokens, shards = math.prod(x.shape[:-1]), shard_count("group")
        # Without a capacity or a loss, groups change no result, so they may follow the mesh.
        free = factor is None and not train
        S = min(config.group_size, math.ceil(tokens / shards) if free else tokens)
        G = math.ceil(tokens / (S * shards)) * shards

        def grouped(a: jax.Array, fill: float) -> jax.Array:
            rest = a.shape[x.ndim - 1 :]
            extra = [(0, G * S - tokens), *[(0, 0)] * len(rest)]
            a = jnp.pad(a.reshape(tokens, *rest), extra, constant_values=fill)
            return constrain(a.reshape(G, S, *rest), "group", *[None] * (1 + len(rest)))

        padding_GS = grouped(jnp.zeros(x.shape[:-1], bool) if padding is None else padding, True)
        x_GSM = jnp.where(padding_GS[..., None], 0, grouped(x, 0))  # padding may hold NaN
        random = train and config.second_expert == "random"
        C = expert_capacity(factor, S, E) if factor else S
        routing = top2_gating(
            jnp.einsum("GSM,ME->GSE", x_GSM, self.wg[...], precision="highest"),
            C,
            padding=padding_GS,
            normalize=config.normalize,
            second_expert="random" if random else "all",
            threshold=config.threshold,
            uniform=grouped(_draws(key, x.shape[:-1]), 0) if random else None,
        )

        weights = self.wi[...].astype(x.dtype), self.wo[...].astype(x.dtype)
        if factor:
            y_GSM = _serve(config.dispatch, C, weights, x_GSM, routing)
        else:
            y_GSM = serve_all(grouped_experts, weights, x_GSM, routing)
        return y_GSM.reshape(G * S, -1)[:tokens].reshape(x.shape), routing.stats


def _serve(
    method: str,
    capacity: int,
    weights: tuple[jax.Array, jax.Array],
    x_GSM: jax.Array,
    routing: Routing,
) -> jax.Array:
    """The paper's layer. Where the split moves between G and E, the compiler adds an all-to-all."""
    wi_EMH, wo_EHM = weights
    use_einsum = target_platform() == "tpu" if method == "auto" else method == "einsum"
    mover = einsum_dispatch if use_einsum else index_dispatch

    x_EGCM = mover.dispatch(x_GSM, routing, len(wi_EMH), capacity)
    x_EGCM = constrain(x_EGCM, None, "group", None, "embed")
    x_EGCM = constrain(x_EGCM, "expert", "expert_group", None, "embed")
    h_EGCH = relu(expert_linear(x_EGCM, wi_EMH))
    h_EGCH = constrain(h_EGCH, "expert", "expert_group", None, "mlp")
    y_EGCM = expert_linear(h_EGCH, wo_EHM)
    y_EGCM = constrain(y_EGCM, "expert", "expert_group", None, "embed")
    y_EGCM = constrain(y_EGCM, None, "group", None, "embed")
    return constrain(mover.combine(y_EGCM, routing), "group", None, "embed")


def _draws(key: jax.Array | None, shape: tuple[int, ...]) -> jax.Array:
    if key is None:
        raise UserError("Training with second_expert='random' needs a key.")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    return noise.uniform(key if key.ndim else noise.row_keys(key, jnp.arange(shape[0])), shape)
