"""One weight's update by AdamW, Adafactor or Muon.

A stacked weight is many matrices, one for each layer and expert. Each is updated by itself, where
Optax would factor, clip and scale across the whole stack.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gshard_moe.kernels import choice
from gshard_moe.kernels.native import library

Moments = dict[str, jax.Array]

_EPSILON = 1e-8
_MUON_BETA = 0.95


class Rule(NamedTuple):
    name: str
    stacked: int  # how many leading axes count matrices
    beta1: float  # of AdamW
    beta2: float
    iterations: int = 5  # of Muon
    dtype: str = "float32"  # the model's. Muon's products may round their operands to it
    every: int = 1  # Muon moves the weight once in so many steps, and by that many steps' worth
    moments: str = "float32"  # the type in which AdamW and Muon keep them


class Step(NamedTuple):
    """Scalars, in the order that native/update.h reads."""

    number: Any  # from 1
    rate: Any
    decay: Any
    clip: Any  # multiplies the gradient
    finite: Any  # if false, nothing changes


def initial_moments(rule: Rule, w: jax.Array) -> Moments:
    moments = _each_matrix(lambda w: _moments(_optax(rule).init(w)), rule)(w)
    return optax.tree.cast(moments, rule.moments)


def global_norm(grads: Any) -> jax.Array:
    if choice.rows(jnp.float32) == "reference":
        return optax.tree.norm(grads)
    total = jax.ShapeDtypeStruct((), jnp.float32)
    return jnp.sqrt(library.call("sum_of_squares", total, *jax.tree.leaves(grads)))


def update(
    rule: Rule, step: Step, w: jax.Array, moments: Moments, grad: jax.Array
) -> tuple[jax.Array, Moments]:
    if rule.every > 1:
        step = step._replace(rate=step.rate * rule.every * (step.number % rule.every == 0))
    return FORMS[choice.update(rule.name)](rule, step, w, moments, grad)


def reference(
    rule: Rule, step: Step, w: jax.Array, moments: Moments, grad: jax.Array
) -> tuple[jax.Array, Moments]:
    exact = optax.tree.cast(moments, jnp.float32)

    def of_matrix(w: jax.Array, moments: Moments, grad: jax.Array) -> Any:
        before = _optax(rule).init(w)._replace(count=step.number - 1, **moments)
        direction, after = _optax(rule).update(grad * step.clip, before, w)
        return w - step.rate * (direction + step.decay * w), _moments(after)

    update_all = functools.partial(_each_matrix(of_matrix, rule), w, exact, grad)
    new_w, new_moments = update_all()
    if rule.every > 1:  # the compiler drops the first call's iterations, which nothing reads
        new_w = jax.lax.cond(step.rate == 0, lambda: w, lambda: update_all()[0])
    if rule.moments == "bfloat16":
        new_moments = {name: _stored(x, step.number) for name, x in new_moments.items()}
    # The choice fuses into the pass that writes the new values.
    return optax.tree.where(step.finite, (new_w, new_moments), (w, moments))


def _stored(moment: jax.Array, number: Any) -> jax.Array:
    """Rounds to bfloat16 at random. To the nearest, a decay of 0.999 would change nothing.

    The noise is a hash of the value and the step, which is the same on every mesh.
    """
    bits = jax.lax.bitcast_convert_type(moment, jnp.uint32)
    noise = bits + jnp.uint32(number) * np.uint32(0x9E3779B9)
    noise = (noise ^ noise >> 16) * np.uint32(0x85EBCA6B)
    noise = (noise ^ noise >> 13) * np.uint32(0xC2B2AE35) >> 16
    return jax.lax.bitcast_convert_type(((bits + noise) >> 16).astype(jnp.uint16), jnp.bfloat16)


def _native(
    rule: Rule, step: Step, w: jax.Array, moments: Moments, grad: jax.Array
) -> tuple[jax.Array, Moments]:
    # `rest` is 1 - beta, which float32 could not work out as exactly.
    if rule.name == "muon":
        names = ["mu"]
        options = {"beta": _MUON_BETA, "rest": 1 - _MUON_BETA, "scale": _muon_scale(w.shape[-2:])}
    else:
        names = ["mu", "nu"]
        options = {"beta1": rule.beta1, "rest1": 1 - rule.beta1}
        options |= {"beta2": rule.beta2, "rest2": 1 - rule.beta2}
    state = [*(moments[name] for name in names), w]
    *new_moments, new_w = library.call(
        rule.name,
        [library.like(x) for x in state],
        *state,
        grad,
        jnp.array(step, jnp.float32),
        in_place=len(state),
        epsilon=_EPSILON,
        iterations=rule.iterations,
        bfloat16=rule.dtype == "bfloat16",
        **{name: float(value) for name, value in options.items()},
    )
    return new_w, dict(zip(names, new_moments, strict=True))


FORMS = {"reference": reference, "native": _native}


def _optax(rule: Rule) -> Any:
    if rule.name == "adafactor":  # as in the paper: factored, without momentum, and clipped
        return _then(
            optax.scale_by_factored_rms(decay_rate=0.8, min_dim_size_to_factor=2),
            optax.chain(optax.clip_by_block_rms(1.0), optax.scale_by_param_block_rms()),
        )
    if rule.name == "muon":
        return _then(
            optax.contrib.scale_by_muon(ns_steps=rule.iterations, beta=_MUON_BETA, eps=_EPSILON),
            optax.stateless_with_tree_map(lambda u, _: u * _muon_scale(u.shape)),
        )
    return optax.scale_by_adam(rule.beta1, rule.beta2, _EPSILON)


def _muon_scale(shape: tuple[int, ...]) -> float:
    """Scales an update to the size of Adam's (Liu et al. 2025), so that one rate serves both."""
    return 0.2 * max(shape) ** 0.5


def _then(
    rule: optax.GradientTransformation, rescale: optax.GradientTransformation
) -> optax.GradientTransformation:
    """A chain whose state is that of `rule`, as `rescale` has none."""

    def update(grad: Any, state: Any, w: Any = None) -> tuple[Any, Any]:
        direction, state = rule.update(grad, state, w)
        return rescale.update(direction, rescale.init(w), w)[0], state

    return optax.GradientTransformation(rule.init, update)


def _each_matrix(function: Callable[..., Any], rule: Rule) -> Callable[..., Any]:
    for _ in range(rule.stacked):
        function = jax.vmap(function)
    return function


def _moments(state: Any) -> Moments:
    return {k: x for k, x in state._asdict().items() if k not in ("count", "ns_coeffs")}
