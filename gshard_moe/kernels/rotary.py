"""Turning pairs of a head's elements by angles. Element i is paired with i + D/2.

H counts the pairs of a head. The angles' B may be 1, and so may their L.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from gshard_moe.kernels import choice
from gshard_moe.kernels.derivatives import with_backward
from gshard_moe.kernels.native import library


def rotate(x_BLND: jax.Array, cosine_BLH: jax.Array, sine_BLH: jax.Array) -> jax.Array:
    return FORMS[choice.rows(x_BLND.dtype)](x_BLND, cosine_BLH, sine_BLH)


def reference(x_BLND: jax.Array, cosine_BLH: jax.Array, sine_BLH: jax.Array) -> jax.Array:
    first_BLNH, second_BLNH = jnp.split(x_BLND.astype(jnp.float32), 2, axis=-1)
    cosine_BL1H, sine_BL1H = cosine_BLH[:, :, None], sine_BLH[:, :, None]
    turned = [
        first_BLNH * cosine_BL1H - second_BLNH * sine_BL1H,
        second_BLNH * cosine_BL1H + first_BLNH * sine_BL1H,
    ]
    return jnp.concatenate(turned, axis=-1).astype(x_BLND.dtype)


def _native(x_BLND: jax.Array, *angles: jax.Array) -> jax.Array:
    """On a CPU, XLA would compute the sines again for every head."""

    def forward(x_BLND: jax.Array, cosine_BLH: jax.Array, sine_BLH: jax.Array) -> jax.Array:
        return library.call("rotate", library.like(x_BLND), x_BLND, cosine_BLH, sine_BLH)

    def backward(
        _: jax.Array, cosine_BLH: jax.Array, sine_BLH: jax.Array, dy_BLND: jax.Array
    ) -> list[jax.Array]:
        return [forward(dy_BLND, cosine_BLH, -sine_BLH)]

    B, L, _, D = x_BLND.shape
    whole = tuple(jnp.broadcast_to(x, (B, L, D // 2)) for x in angles)
    return with_backward(reference, forward, backward, (x_BLND,), whole)


FORMS: dict[str, Callable[..., jax.Array]] = {"reference": reference, "native": _native}
