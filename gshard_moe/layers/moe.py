"""The mixture-of-experts layer."""

import jax
import jax.numpy as jnp
from flax import nnx

from gshard_moe.config import RoutingConfig
from gshard_moe.config.model import Activation
from gshard_moe.errors import UserError
from gshard_moe.kernels import choice, mixture
from gshard_moe.kernels.grouped import grouped_experts
from gshard_moe.kernels.products import exact_linear
from gshard_moe.layers import noise
from gshard_moe.layers.exchange import serve_slots
from gshard_moe.layers.feed_forward import FeedForward, Matrices
from gshard_moe.layers.groups import Groups
from gshard_moe.layers.weights import adopt_weights, weight
from gshard_moe.routing import RouterStats, Routing, expert_capacity
from gshard_moe.routing.dispatch.dropless import serve_all
from gshard_moe.routing.router import ROUTERS, Languages, Losses, Router, RouterSpec, Tokens


class RouterBias(nnx.Variable):
    """Not a `Param`, because `MoE.rebalance` moves it and gradients do not."""


class MoE(Matrices):
    """Feed-forward experts behind a router, for any model, with or without a mesh.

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
        biases: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.routing = config = routing or RoutingConfig()
        if num_experts < (least := max(2, config.top_k)):
            raise UserError(f"This gate needs at least {least} experts; got {num_experts}.")
        self.wg = weight(rngs, (width, num_experts), ("weight_embed", None), fan_in=width)
        super().__init__(width, hidden, activation, rngs, num_experts, biases)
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
        spec = RouterSpec(width, num_experts, config, shared_experts)
        self.router: Router = ROUTERS.call(config.router, spec, rngs, options=config.options)
        adopt_weights(self.router)

    def __call__(
        self,
        x: jax.Array,
        padding: jax.Array | None = None,
        *,
        train: bool = False,
        key: jax.Array | None = None,
        languages: Languages | None = None,
    ) -> tuple[jax.Array, RouterStats]:
        """The experts' output, without the residual, and the router's losses and counts.

        Args:
          x: [..., M]. The experts compute in its dtype, and the router in float32.
          padding: [...], true where padded.
          train: applies the capacity, the random second expert and output masking. Otherwise the
            layer is deterministic and, unless `eval_capacity_factor` is set, drops nothing.
          key: for what is random in training: one key, or one for each row of `x`.
          languages: ids that broadcast to [...], for a router that uses them.
        """
        config = self.routing
        E = self.wg.shape[1]
        factor = config.capacity_factor if train else config.eval_capacity_factor
        # Without a capacity or a loss, groups change no result, so they may follow the mesh.
        groups = Groups(x.shape[:-1], config.group_size, follow_mesh=factor is None and not train)
        capacity = expert_capacity(factor, groups.size, E, config.top_k) if factor else None

        padding_GS = groups.split(False if padding is None else padding, fill=True)
        x_GSM = groups.split_vectors(x, "embed")
        x_GSM = jnp.where(padding_GS[..., None], 0, x_GSM)  # padding may hold NaN
        source, target = languages or (0, 0)
        tokens = Tokens(
            x_GSM=x_GSM,
            logits_GSE=self._gate(x_GSM),
            padding_GS=padding_GS,
            languages=Languages(groups.split(source), groups.split(target)),
            bias_E=None if self.bias is None else self.bias[...],
            train=train,
            uniform=lambda n: groups.split_vectors(_draws(key, (*x.shape[:-1], n)), None),
            gate=self._gate,
        )
        routing, losses = self.router(tokens, capacity)

        y_GSM = self._serve(x_GSM, routing, capacity)
        if self.bo is not None:  # the mixture of the experts' biases needs no dispatch
            weight_GSE = (jax.nn.one_hot(routing.expert, E) * routing.weight[..., None]).sum(2)
            y_GSM += (weight_GSE @ self.bo[...]).astype(y_GSM.dtype)
        if self.shared:
            shared_GSM = self.shared(x_GSM, ("group", None))
            if (weight_GS := self.router.shared_weight(tokens)) is not None:
                shared_GSM *= weight_GS[..., None].astype(shared_GSM.dtype)
            y_GSM += shared_GSM
        return groups.join(y_GSM), _with_losses(routing.stats, losses, padding_GS)

    def rebalance(self, stats: RouterStats) -> None:
        """With `balance="bias"`, call this after each step: it favours the less loaded experts."""
        if self.bias is not None:
            excess = stats.load * stats.load.shape[-1] - stats.tried[..., None]
            self.bias[...] -= self.routing.bias_rate * jnp.sign(excess)

    def _gate(self, x: jax.Array) -> jax.Array:
        return exact_linear(x, self.wg[...])

    def _serve(self, x_GSM: jax.Array, routing: Routing, capacity: int | None) -> jax.Array:
        matrices = self.matrices(x_GSM)
        method = choice.dispatch(self.routing.dispatch, x_GSM.dtype) if capacity else "sorted"
        if capacity and method != "sorted":
            return serve_slots(method, capacity, matrices, x_GSM, routing)
        if mixture.suits(matrices, x_GSM):
            return mixture.mix_experts(matrices, x_GSM, routing.weight, routing.expert)
        return serve_all(grouped_experts, matrices, x_GSM, routing)


def _with_losses(stats: RouterStats, losses: Losses, padding_GS: jax.Array) -> RouterStats:
    sums = {name: jnp.where(padding_GS, 0, loss_GS).sum() for name, loss_GS in losses.items()}
    return stats._replace(loss_sums=sums) if sums else stats


def _draws(key: jax.Array | None, shape: tuple[int, ...]) -> jax.Array:
    if not shape[-1]:
        return jnp.zeros(shape)
    if key is None:
        raise UserError("Random routing, as with second_expert='random', needs a key.")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    return noise.uniform(key if key.ndim else noise.row_keys(key, jnp.arange(shape[0])), shape)
