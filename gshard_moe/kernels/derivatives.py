"""Derivatives of kernels that JAX cannot look into. Second ones go through a plain reference."""

import functools
from collections.abc import Callable
from typing import Any

import jax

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
    inputs: tuple[jax.Array, ...],
    labels: tuple[Any, ...] = (),
) -> jax.Array:
    """`forward(*inputs, *labels)`. `backward` also takes `dy`, and gives the inputs' gradients."""

    def value(inputs: Any, labels: Any) -> jax.Array:
        return derived_as(reference, forward, *inputs, *labels)

    def plain_gradients(inputs: Any, labels: Any, dy: jax.Array) -> Any:
        return jax.vjp(lambda *inputs: reference(*inputs, *labels), *inputs)[1](dy)

    def gradients(inputs: Any, labels: Any, dy: jax.Array) -> Any:
        return tuple(backward(*inputs, *labels, dy))

    function = jax.custom_vjp(value)
    function.defvjp(
        lambda *args: (value(*args), args),
        lambda args, dy: (derived_as(plain_gradients, gradients, *args, dy), None),
    )
    return function(inputs, labels)
