"""The keys and values that decoding keeps, and attention to them.

Each of B slots decodes one sentence with K beams, and is at its own position. As in GShard, the
beams share one sequence, of which each sees its ancestors, so a cache is never reordered.
Without an encoder, the sequence begins with L places for the prompt, which all beams see.
P counts the places in that sequence, and W is the width of all the heads of keys.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gshard_moe.kernels import attention, choice
from gshard_moe.kernels.native import library
from gshard_moe.sharding import constrain


class Prompts(NamedTuple):
    """What the first places of a cache hold."""

    real_BL: jax.Array
    shared: jax.Array  # how many are the same in all slots, and are written only to the first


class View(NamedTuple):
    """What the beams see of a cache."""

    beam_BKT: jax.Array  # which beam computed each position, or -1. If all agree, K may be 1.
    live_BK: jax.Array
    # For a cache that grows: each slot's position, and a count of steps that all slots share.
    position_B: jax.Array | None = None
    clock: jax.Array | None = None
    bias_NT: jax.Array | None = None  # by a key's distance from the query
    prompts: Prompts | None = None

    @property
    def prompt_places(self) -> int:
        return self.prompts.real_BL.shape[1] if self.prompts else 0

    @property
    def place_B(self) -> jax.Array:
        """Each slot's position in its whole sequence."""
        assert self.position_B is not None
        return self.position_B + (self.prompts.real_BL.sum(1) if self.prompts else 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """The reference. All slots write at the clock's place, as a scatter is slow on a TPU."""

    key_BNDP: jax.Array  # as the product reads it, or each step would transpose it
    value_BNPD: jax.Array

    @classmethod
    def empty(cls, B: int, P: int, N: int, D: int, dtype: DTypeLike) -> Self:
        zeros_BNPD = jnp.zeros((B, N, P, D), dtype)
        return cls._placed(zeros_BNPD.mT, zeros_BNPD)

    @classmethod
    def _placed(cls, *arrays: jax.Array) -> Self:
        return cls(*(constrain(x, "batch", "heads", None, None) for x in arrays))

    def fill(
        self, key_RND: jax.Array, value_RND: jax.Array, slot_R: jax.Array, place_R: jax.Array
    ) -> Self:
        """Writes sources to their slots. The slot number B stands for none."""
        return self._placed(
            self.key_BNDP.at[slot_R, :, :, place_R].set(key_RND, mode="drop"),
            self.value_BNPD.at[slot_R, :, place_R].set(value_RND, mode="drop"),
        )

    def share(self, count: jax.Array) -> Self:
        """Gives all slots the first `count` places of slot 0."""
        is_shared_P = jnp.arange(self.key_BNDP.shape[3]) < count
        return self._placed(
            jnp.where(is_shared_P, self.key_BNDP[:1], self.key_BNDP),
            jnp.where(is_shared_P[:, None], self.value_BNPD[:1], self.value_BNPD),
        )

    def append(self, key_BKND: jax.Array, value_BKND: jax.Array, view: View) -> Self:
        assert view.clock is not None
        _, K, T = view.beam_BKT.shape
        start = view.prompt_places + view.clock % T * K
        key_BNKD, value_BNKD = key_BKND.swapaxes(1, 2), value_BKND.swapaxes(1, 2)
        return self._placed(
            jax.lax.dynamic_update_slice_in_dim(self.key_BNDP, key_BNKD.mT, start, 3),
            jax.lax.dynamic_update_slice_in_dim(self.value_BNPD, value_BNKD, start, 2),
        )

    def attend(self, query_BKND: jax.Array, view: View) -> jax.Array:
        (B, K, _, D), N = query_BKND.shape, self.key_BNDP.shape[1]
        sees_BKP, distance_BP = self._seen(view)

        def of_queries(query_BNKD: jax.Array, bias_BN1P: jax.Array | None) -> jax.Array:
            return attention.reference(
                query_BNKD, self.key_BNDP, self.value_BNPD, sees_BKP, bias_BN1P
            )

        # Mapped over the G query heads that share a key's head, so that the cache is not copied.
        query_BNGKD = query_BKND.swapaxes(1, 2).reshape(B, N, -1, K, D)
        bias_BNG1P = None
        if view.bias_NT is not None:
            bias_BNP = view.bias_NT[:, distance_BP].swapaxes(0, 1)
            bias_BNG1P = bias_BNP.reshape(len(bias_BNP), N, -1, 1, bias_BNP.shape[2])
        y_BNGKD = jax.vmap(of_queries, in_axes=2, out_axes=2)(query_BNGKD, bias_BNG1P)
        return y_BNGKD.reshape(B, -1, K, D).swapaxes(1, 2)

    def _seen(self, view: View) -> tuple[jax.Array, jax.Array]:
        """Which places each beam sees, and how far back they lie. B may be 1 in the latter."""
        beam_BKT, L = view.beam_BKT, view.prompt_places
        (B, K, T), P = beam_BKT.shape, self.key_BNDP.shape[3]
        beams, distance_T = (P - L) // T, jnp.zeros(T, int)
        if view.clock is not None and view.position_B is not None:
            distance_T = (view.clock - jnp.arange(T)) % T
            position_B1T = (view.position_B[:, None, None] - distance_T) % T
            beam_BKT = jnp.take_along_axis(beam_BKT, position_B1T, 2)
        sees_BKP = jax.nn.one_hot(beam_BKT, beams, dtype=bool).reshape(B, K, P - L)
        distance_BP = distance_T.repeat(beams)[None]
        if not view.prompts:
            return sees_BKP, distance_BP
        real_BKL = view.prompts.real_BL[:, None].repeat(K, 1)
        distance_BL = view.place_B[:, None] - jnp.arange(L)
        return jnp.dstack([real_BKL, sees_BKP]), jnp.hstack([distance_BL, distance_BP.repeat(B, 0)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Native:
    """A slot writes at its own position. Places that it never reaches take no memory."""

    key_BPW: jax.Array
    value_BPW: jax.Array

    @classmethod
    def empty(cls, B: int, P: int, N: int, D: int, dtype: DTypeLike) -> Self:
        return cls(*(library.uninitialised((B, P, N * D), dtype) for _ in range(2)))

    def fill(
        self, key_RND: jax.Array, value_RND: jax.Array, slot_R: jax.Array, place_R: jax.Array
    ) -> Self:
        _, P, W = self.key_BPW.shape
        old = self.key_BPW, self.value_BPW
        new = (x.reshape(-1, W).astype(jnp.float32) for x in (key_RND, value_RND))
        row_R = (slot_R * P + place_R).ravel().astype(jnp.int32)
        results = list(map(library.like, old))
        return type(self)(*library.call("write_cache", results, *old, *new, row_R, in_place=2))

    def share(self, count: jax.Array) -> Self:
        """The kernel reads those places from slot 0, so they stay in the processor's cache."""
        return self

    def append(self, key_BKND: jax.Array, value_BKND: jax.Array, view: View) -> Self:
        assert view.position_B is not None
        B, K = view.live_BK.shape
        slot_BK = jnp.where(view.live_BK, jnp.arange(B)[:, None], B)
        place_BK = view.prompt_places + view.position_B[:, None] * K + jnp.arange(K)
        return self.fill(key_BKND, value_BKND, slot_BK, place_BK)

    def attend(self, query_BKND: jax.Array, view: View) -> jax.Array:
        exact_BKND = query_BKND.astype(jnp.float32)
        inputs = [self.key_BPW, self.value_BPW, exact_BKND]
        inputs += [view.beam_BKT.astype(jnp.int32), view.live_BK]
        no_prompts = Prompts(jnp.zeros((len(query_BKND), 0), bool), jnp.int32(0))
        real_BL, shared = view.prompts or no_prompts
        inputs += [real_BL.sum(1, dtype=jnp.int32), shared]
        inputs += [] if view.bias_NT is None else [view.bias_NT]
        y_BKND = library.call(
            "attend_cache", library.like(exact_BKND), *inputs, prompt_places=view.prompt_places
        )
        return y_BKND.astype(query_BKND.dtype)


Cache = Ring | Native

FORMS: dict[str, type[Ring] | type[Native]] = {"reference": Ring, "native": Native}


def empty_cache(slots: int, places: int, heads: int, head_size: int, dtype: DTypeLike) -> Cache:
    return FORMS[choice.decoding()].empty(slots, places, heads, head_size, dtype)
