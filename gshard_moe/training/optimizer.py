"""AdamW and Adafactor, with their schedules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gshard_moe.config import OptimizerConfig
from gshard_moe.sharding.layout import Axes

# A stacked weight is many independent matrices, one for each layer and expert.
_STACKING_AXES = ("layer", "expert")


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
    """Its state holds the moments alone, so a resumed run may change any other setting."""

    def __init__(self, config: OptimizerConfig, axes: Any) -> None:
        """`axes` has the logical axes of each weight."""
        self.config = config
        self.axes = axes
        if config.name == "adamw":
            self.core = optax.scale_by_adam(config.beta1, config.beta2)
        else:
            self.core = _adafactor(axes)

    def init(self, weights: Any) -> Any:
        return self.core.init(weights)

    def state_axes(self, weights: Any) -> Any:
        """Logical axes for `init(weights)`, so that an expert's moments lie with the expert."""
        state = jax.eval_shape(self.init, weights)
        if self.config.name == "adamw":
            return state._replace(count=(), mu=self.axes, nu=self.axes)

        def of_weight(_: Any, axes: Axes, moments: optax.FactoredState) -> optax.FactoredState:
            return jax.tree.map(lambda x: _stacking(axes)[: x.ndim], moments)

        return jax.tree.map(of_weight, weights, self.axes, state)

    def update(
        self, weights: Any, state: Any, grads: Any, norm: jax.Array, rate: jax.Array
    ) -> tuple[Any, Any]:
        """The new weights and state. `norm` is the global norm of `grads`."""
        if limit := self.config.clip_norm:
            grads = optax.tree.scale(limit / jnp.maximum(norm, limit), grads)
        directions, state = self.core.update(grads, state, weights)

        def step(w: jax.Array, direction: jax.Array, axes: Axes) -> jax.Array:
            is_matrix = len(axes) - len(_stacking(axes)) > 1  # the norms' scales do not decay
            return w - rate * (direction + self.config.weight_decay * is_matrix * w)

        return jax.tree.map(step, weights, directions, self.axes), state


def _stacking(axes: Axes) -> tuple[str | None, ...]:
    return tuple(axis for axis in axes if axis in _STACKING_AXES)


def _adafactor(axes: Any) -> optax.GradientTransformation:
    """The paper's Adafactor, on each matrix by itself.

    Given a stacked weight, Optax would factor, clip and scale across experts and layers.
    """
    moments = optax.scale_by_factored_rms(decay_rate=0.8, min_dim_size_to_factor=2)
    rescale = optax.chain(optax.clip_by_block_rms(1.0), optax.scale_by_param_block_rms())

    def update_matrix(grad: Any, state: Any, w: Any) -> tuple[Any, Any]:
        direction, state = moments.update(grad, state, w)
        return rescale.update(direction, rescale.init(w), w)[0], state

    def each_matrix(function: Callable[..., Any], own: Axes) -> Callable[..., Any]:
        for _ in _stacking(own):
            function = jax.vmap(function)
        return function

    def init(weights: Any) -> Any:
        return jax.tree.map(lambda w, own: each_matrix(moments.init, own)(w), weights, axes)

    def update(grads: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        pairs = jax.tree.map(
            lambda g, s, w, own: each_matrix(update_matrix, own)(g, s, w),
            grads,
            state,
            weights,
            axes,
        )
        return (
            jax.tree.map(lambda _, pair: pair[0], grads, pairs),
            jax.tree.map(lambda _, pair: pair[1], grads, pairs),
        )

    return optax.GradientTransformation(init, update)
