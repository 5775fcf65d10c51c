"""Cutting a batch's tokens into the groups that are routed together, and joining them again."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gshard_moe.sharding import constrain
from gshard_moe.sharding.layout import shard_count


class Groups:
    """`count` groups of `size` tokens. Padding gives every device a whole number of them."""

    def __init__(self, token_shape: tuple[int, ...], largest: int, follow_mesh: bool) -> None:
        """With `follow_mesh`, groups shrink until each device has one."""
        self._token_shape = token_shape
        self._tokens = math.prod(token_shape)
        shards = math.lcm(shard_count("group"), shard_count("expert_group"))
        available = math.ceil(self._tokens / shards) if follow_mesh else self._tokens
        self.size = min(largest, available)
        self.count = math.ceil(self._tokens / (self.size * shards)) * shards

    def split(self, values: ArrayLike, fill: int = 0) -> jax.Array:
        """One value per token, as [G,S]."""
        value_N = jnp.broadcast_to(values, self._token_shape).ravel()
        value_N = jnp.pad(value_N, (0, self._extra), constant_values=fill)
        return constrain(value_N.reshape(self.count, self.size), "group", None)

    def split_vectors(self, x: jax.Array, axis: str | None) -> jax.Array:
        """One vector per token, as [G,S,M]. `axis` is the logical name of M."""
        M = x.shape[-1]
        x_NM = jnp.pad(x.reshape(self._tokens, M), [(0, self._extra), (0, 0)])
        return constrain(x_NM.reshape(self.count, self.size, M), "group", None, axis)

    def join(self, y_GSM: jax.Array) -> jax.Array:
        y_NM = y_GSM.reshape(self.count * self.size, -1)
        return y_NM[: self._tokens].reshape(*self._token_shape, -1)

    @property
    def _extra(self) -> int:
        return self.count * self.size - self._tokens
