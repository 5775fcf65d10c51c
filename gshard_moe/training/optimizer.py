"""AdamW, Adafactor and Muon, with their schedules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gshard_moe.config import OptimizerConfig
from gshard_moe.sharding.layout import Axes

# A stacked weight is many independent matrices, one for each layer and expert.
_STACKING_AXES = ("layer", "expert")

Moments = dict[str, jax.Array]


def learning_rate(config: OptimizerConfig, steps: int, step: jax.Array) -> jax.Array:
    """The rate at `step`, counted from 1. Every schedule peaks at `config.learning_rate`."""
    warmup = max(config.warmup_steps, 1)
    done = jnp.clip((step - warmup) / max(steps + 1 - warmup, 1), 0, 1)
    rise = jnp.minimum(step / warmup, 1)
    rsqrt = jnp.sqrt(warmup / jnp.maximum(step, warmup))
    shapes = {
        "rsqrt": rise * rsqrt,
        "flat_rsqrt": rsqrt,
        "linear": rise * (1 - done),
        "cosine": rise * (1 + jnp.cos(jnp.pi * done)) / 2,
        "constant": rise,
    }
    return config.learning_rate * shapes[config.schedule]


class Optimizer:
    """Updates each matrix by itself: Optax would factor, clip and scale across a whole stack.

    Its state holds the moments alone, so a resumed run may change any other setting.
    """

    def __init__(self, config: OptimizerConfig, axes: Any) -> None:
        """`axes` has the logical axes of each weight."""
        self.config = config
        self.axes = axes

    def init(self, weights: Any) -> Any:
        def of_weight(w: jax.Array, axes: Axes) -> Moments:
            return _each_matrix(lambda w: _moments(self._rule(axes).init(w)), axes)(w)

        return jax.tree.map(of_weight, weights, self.axes)

    def state_axes(self, weights: Any) -> Any:
        """Logical axes for `init(weights)`, so that an expert's moments lie with the expert."""

        def of_weight(w: jax.Array, axes: Axes, moments: Moments) -> dict[str, Axes]:
            return {k: axes if x.shape == w.shape else _stacking(axes) for k, x in moments.items()}

        return jax.tree.map(of_weight, weights, self.axes, jax.eval_shape(self.init, weights))

    def update(
        self,
        weights: Any,
        state: Any,
        grads: Any,
        norm: jax.Array,
        rate: jax.Array,
        step: jax.Array,
    ) -> tuple[Any, Any]:
        """The new weights and state. `norm` is the global norm of `grads`; `step` counts from 1."""
        limit = self.config.clip_norm
        clip = limit / jnp.maximum(norm, limit) if limit else 1

        def of_weight(w: jax.Array, axes: Axes, moments: Moments, grad: jax.Array) -> Any:
            rule = self._rule(axes)
            own_rate = rate * self.config.expert_rate if "expert" in axes else rate

            def of_matrix(w: jax.Array, moments: Moments, grad: jax.Array) -> Any:
                before = rule.init(w)._replace(count=step - 1, **moments)
                direction, after = rule.update(grad * clip, before, w)
                if self.config.weight_decay and w.ndim > 1:  # the norms' scales do not decay
                    direction += self.config.weight_decay * w
                return w - own_rate * direction, _moments(after)

            return _each_matrix(of_matrix, axes)(w, moments, grad)

        pairs = jax.tree.map(of_weight, weights, self.axes, state, grads)
        return (
            jax.tree.map(lambda _, pair: pair[0], weights, pairs),
            jax.tree.map(lambda _, pair: pair[1], weights, pairs),
        )

    def _rule(self, axes: Axes) -> Any:
        config = self.config
        if config.name == "adafactor":
            return _adafactor()
        if config.name == "muon" and {"heads", "mlp"} & set(axes):
            return _muon()
        return optax.scale_by_adam(config.beta1, config.beta2)


def _stacking(axes: Axes) -> tuple[str | None, ...]:
    return tuple(axis for axis in axes if axis in _STACKING_AXES)


def _each_matrix(function: Callable[..., Any], axes: Axes) -> Callable[..., Any]:
    for _ in _stacking(axes):
        function = jax.vmap(function)
    return function


def _moments(state: Any) -> Moments:
    return {k: x for k, x in state._asdict().items() if k not in ("count", "ns_coeffs")}


def _then(
    rule: optax.GradientTransformation, rescale: optax.GradientTransformation
) -> optax.GradientTransformation:
    """A chain whose state is that of `rule`, as `rescale` has none."""

    def update(grad: Any, state: Any, w: Any = None) -> tuple[Any, Any]:
        direction, state = rule.update(grad, state, w)
        return rescale.update(direction, rescale.init(w), w)[0], state

    return optax.GradientTransformation(rule.init, update)


def _adafactor() -> optax.GradientTransformation:
    """As in the paper: factored, without momentum, and with updates clipped."""
    return _then(
        optax.scale_by_factored_rms(decay_rate=0.8, min_dim_size_to_factor=2),
        optax.chain(optax.clip_by_block_rms(1.0), optax.scale_by_param_block_rms()),
    )


def _muon() -> optax.GradientTransformation:
    """Scaled to the size of Adam's updates (Liu et al. 2025), so that one rate serves both."""
    return _then(
        optax.contrib.scale_by_muon(),
        optax.stateless_with_tree_map(lambda u, _: u * 0.2 * max(u.shape) ** 0.5),
    )
