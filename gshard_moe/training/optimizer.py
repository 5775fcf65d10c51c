"""AdamW, Adafactor and Muon, and the weights that `train.freeze` fixes."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from gshard_moe.config import OptimizerConfig
from gshard_moe.errors import UserError
from gshard_moe.kernels.update import Moments, Rule, Step, initial_moments, update
from gshard_moe.sharding.layout import Axes
from gshard_moe.sharding.placement import dotted

# A stacked weight is many independent matrices, one for each layer and expert.
_STACKING_AXES = ("layer", "expert")

_ROUTER_NAMES = {"wg", "bias", "router"}  # within an MoE layer


class Optimizer:
    """Its state holds the moments alone, so a resumed run may change any other setting."""

    def __init__(
        self,
        config: OptimizerConfig,
        axes: Any,
        dtype: str = "float32",
        trained: Any = None,
        factors: Any = None,
    ) -> None:
        """`dtype` is the model's. The others have an entry for each weight: its logical axes,
        whether it is trained, and what multiplies its rate without changing its decay.
        """
        self._factors = factors or jax.tree.map(lambda _: 1.0, axes, is_leaf=_is_axes)
        self.trained = trained or jax.tree.map(lambda _: True, axes, is_leaf=_is_axes)
        self.config = config
        self.axes = axes
        self.dtype = dtype

    def init(self, weights: Any) -> Any:
        def of_weight(w: jax.Array, axes: Axes, is_trained: bool) -> Moments:
            return initial_moments(self._rule(axes), w) if is_trained else {}

        return jax.tree.map(of_weight, weights, self.axes, self.trained)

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
        finite: jax.Array | bool = True,
    ) -> tuple[Any, Any]:
        """The new weights and state. `norm` is the global norm of `grads`; `step` counts from 1.

        Unless `finite`, they are the old ones.
        """
        limit = self.config.clip_norm
        clip = limit / jnp.maximum(norm, limit) if limit else 1

        def of_weight(w: jax.Array, axes: Axes, factor: float, moments: Moments, grad: Any) -> Any:
            if grad is None:  # frozen
                return w, moments
            rule = self._rule(axes)
            factor *= self.config.embedding_rate if "vocab" in axes else 1
            own_rate = rate * factor * (self.config.expert_rate if "expert" in axes else 1)
            is_vector = w.ndim == rule.stacked + 1  # a norm's scale or a bias, which do not decay
            decay = 0 if is_vector else self.config.weight_decay / factor
            return update(rule, Step(step, own_rate, decay, clip, finite), w, moments, grad)

        pairs = jax.tree.map(of_weight, weights, self.axes, self._factors, state, grads)
        return (
            jax.tree.map(lambda _, pair: pair[0], weights, pairs),
            jax.tree.map(lambda _, pair: pair[1], weights, pairs),
        )

    def _rule(self, axes: Axes) -> Rule:
        config, name = self.config, self.config.name
        is_matrix = len(axes) - len(_stacking(axes)) == 2
        if name == "muon" and not (is_matrix and {"heads", "mlp"} & set(axes)):
            name = "adamw"
        rule = Rule(name, len(_stacking(axes)), config.beta1, config.beta2)
        rule = rule._replace(dtype=self.dtype, moments=config.moments)
        if name == "muon" and "expert" in axes:
            return rule._replace(iterations=config.expert_iterations, every=config.expert_every)
        return rule


def _is_axes(node: Any) -> bool:
    return isinstance(node, tuple)


def _stacking(axes: Axes) -> tuple[str | None, ...]:
    return tuple(axis for axis in axes if axis in _STACKING_AXES)


def trained_mask(weights: Any, axes: Any, freeze: Collection[str]) -> Any:
    """True for each weight that is trained."""

    def is_trained(path: Any, _: Any, own_axes: Axes) -> bool:
        top, *rest = dotted(path).split(".")
        parts = {top if top in ("encoder", "decoder") else "embeddings"}
        if "feed_forward" in rest and rest[rest.index("feed_forward") + 1] in _ROUTER_NAMES:
            parts.add("routers")
        if "expert" not in own_axes and "shared" not in rest:
            parts.add("all_but_experts")
        return parts.isdisjoint(freeze)

    mask = jax.tree.map_with_path(is_trained, weights, axes)
    if not any(jax.tree.leaves(mask)):
        raise UserError("train.freeze leaves nothing to train. Take a part out of it.")
    return mask


def only_trained(mask: Any, tree: Any) -> Any:
    """The tree with None for each frozen weight."""
    return jax.tree.map(lambda is_trained, x: x if is_trained else None, mask, tree)


def joined(mask: Any, trained: Any, whole: Any) -> Any:
    """`whole` with the values of `trained`, where it is not frozen."""
    return jax.tree.map(
        lambda is_trained, new, old: new if is_trained else old, mask, trained, whole
    )
