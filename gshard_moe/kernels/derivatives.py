"""Derivatives of kernels that JAX cannot look into. Second ones go through a plain reference."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

Function = Callable[..., Any]


def derived_as(reference: Function, kernel: Function, *args: Any, **options: Any) -> Any:
    """Calls `kernel`. Any derivative that reaches it is that of `reference`."""
    reference = functools.partial(reference, **options)
    function = jax.custom_jvp(functools.partial(kernel, **options))
    function.defjvp(lambda primals, tangents: jax.jvp(reference, primals, tangents))
    return function(*args)


def with_backward(
    reference: Function,
    forward: Function,
    backward: Function,
    inputs: tuple[Any, ...],
    labels: tuple[Any, ...] = (),
) -> jax.Array:
    """`forward(*inputs, *labels)`. `backward` also takes `dy`, and gives the inputs' gradients.

    `forward` may give a tuple. What follows its result is kept for `backward`, and precedes `dy`.
    """

    def with_kept(inputs: Any, labels: Any) -> tuple[jax.Array, Any]:
        found = forward(*jax.lax.stop_gradient((*inputs, *labels)))
        y, *kept = checkpoint_name(found, "product") if isinstance(found, tuple) else [found]
        y = derived_as(lambda _, *args: reference(*args), lambda y, *_: y, y, *inputs, *labels)
        return y, (inputs, labels, kept)

    def plain_gradients(inputs: Any, labels: Any, kept: Any, dy: jax.Array) -> Any:
        return jax.vjp(lambda *inputs: reference(*inputs, *labels), *inputs)[1](dy)

    def gradients(inputs: Any, labels: Any, kept: Any, dy: jax.Array) -> Any:
        return tuple(backward(*inputs, *labels, *kept, dy))

    function = jax.custom_vjp(lambda *args: with_kept(*args)[0])
    function.defvjp(
        with_kept, lambda saved, dy: (derived_as(plain_gradients, gradients, *saved, dy), None)
    )
    return function(inputs, labels)
