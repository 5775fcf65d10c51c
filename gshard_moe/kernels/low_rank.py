"""A frozen weight with a LoRA adapter (Hu et al. 2021). R is the adapter's rank."""

import dataclasses
from collections.abc import Callable
from types import EllipsisType
from typing import Any, Self

import jax

Product = Callable[[jax.Array, jax.Array], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted:
    """Stands for `w + a @ b`, which is never formed. Any leading axes are on all three."""

    w_IO: Any
    a_IR: jax.Array
    b_RO: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.w_IO.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: EllipsisType) -> Self:
        """Lets a layer read it as it reads a parameter."""
        return dataclasses.replace(self, w_IO=self.w_IO[...])


def with_adapter(product: Product, x: jax.Array, w: jax.Array | Adapted) -> jax.Array:
    """`product(x, w)`, for a weight that may have an adapter."""
    if not isinstance(w, Adapted):
        return product(x, w)
    return product(x, w.w_IO) + product(product(x, w.a_IR), w.b_RO)
