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
    def of_matrix(w: jax.Array, moments: Moments, grad: jax.Array) -> Any:
        before = _optax(rule).init(w)._replace(count=step.number - 1, **moments)
        direction, after = _optax(rule).update(grad * step.clip, before, w)
        return direction, _moments(after)

    direction, new = _each_matrix(of_matrix, rule)(w, optax.tree.cast(moments, jnp.float32), grad)
    if rule.moments == "bfloat16":
        new = {name: _stored(x, step.number) for name, x in new.items()}
    # Each choice fuses into the pass that writes the new values.
    new = optax.tree.where(step.finite, new, moments)
    if rule.name == "muon":
        # Or each pass over the direction would read the momentum again.
        direction, new = jax.lax.optimization_barrier((direction.astype(rule.dtype), new))
        orthogonal = functools.partial(_newton_schulz, rule.iterations)
        rests = rule.every > 1 and step.rate == 0
        direction = jax.lax.cond(rests, jnp.zeros_like, orthogonal, direction.astype(jnp.float32))
    return jnp.where(step.finite, w - step.rate * (direction + step.decay * w), w), new


def _newton_schulz(iterations: int, x: jax.Array) -> jax.Array:
    """Each matrix, made nearly orthogonal. Optax's transposes would reach back to the weights."""
    a, b, c = 3.4445, -4.7750, 2.0315
    is_tall = x.shape[-2] > x.shape[-1]

    def iterate(_: int, x: jax.Array) -> jax.Array:
        gram = x.mT @ x if is_tall else x @ x.mT
        factor = b * gram + c * gram @ gram
        return a * x + (x @ factor if is_tall else factor @ x)

    x /= jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + _EPSILON
    return jax.lax.fori_loop(0, iterations, iterate, x, unroll=True) * _muon_scale(x.shape[-2:])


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
        return optax.GradientTransformation(lambda w: _Momentum(0, jnp.zeros_like(w)), _nesterov)
    return optax.scale_by_adam(rule.beta1, rule.beta2, _EPSILON)


class _Momentum(NamedTuple):
    count: Any
    mu: jax.Array


def _nesterov(grad: Any, state: Any, _: Any = None) -> tuple[jax.Array, _Momentum]:
    """Muon's direction before its iteration, with each term's bias corrected."""
    beta, count = _MUON_BETA, state.count + 1
    mu = beta * state.mu + (1 - beta) * grad
    direction = beta * mu / (1 - beta ** (count + 1)) + (1 - beta) * grad / (1 - beta**count)
    return direction, _Momentum(count, mu)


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
    return {k: x for k, x in state._asdict().items() if k != "count"}
