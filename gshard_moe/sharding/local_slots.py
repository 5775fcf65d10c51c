"""The slots whose group and expert lie on the same device, so that their tokens need not travel.

The functions select by masks, which the compiler splits over the mesh without a collective.

Letters in names: E experts are P shards of V. G groups are D copies of the experts, by Q shards,
by F groups on a device. A slot is local where P equals Q.
"""

import jax
import jax.numpy as jnp

from gshard_moe.sharding.layout import mesh_axes, shard_count

_P, _Q = 0, 3  # their places in [P,V,D,Q,F,C,M]


def are_separable(num_experts: int) -> bool:
    """Whether some slots travel, and the current rules order the groups as described above."""
    shards = shard_count("expert")
    by_group = jax.tree.leaves(mesh_axes("group"))
    by_expert = jax.tree.leaves([mesh_axes("expert_group"), mesh_axes("expert")])
    return shards > 1 and num_experts % shards == 0 and by_group == by_expert


def take(x_EGCM: jax.Array) -> jax.Array:
    """The local slots of a tensor that is split by group. The result is split by expert."""
    x_VDQFCM = jnp.where(_shard(_P) == _shard(_Q), _in_shards(x_EGCM), 0).sum(_P)
    x_QVDFCM = jnp.moveaxis(x_VDQFCM, 2, 0)
    return _flat(x_QVDFCM[:, :, :, None])


def put(x_EGCM: jax.Array, local_EGCM: jax.Array) -> jax.Array:
    """Replaces the slots that `take` gives."""
    local_1VDQFCM = _in_shards(local_EGCM, 1).swapaxes(_P, _Q)
    return _flat(jnp.where(_shard(_P) == _shard(_Q), local_1VDQFCM, _in_shards(x_EGCM)))


def remove(x_EGCM: jax.Array) -> jax.Array:
    """A tensor that is split by expert, without its local slots."""
    x_PVDQFCM = _in_shards(x_EGCM)
    is_before = _shard(_Q)[:, :, :, :-1] < _shard(_P)
    return _flat(jnp.where(is_before, x_PVDQFCM[:, :, :, :-1], x_PVDQFCM[:, :, :, 1:]))


def make_room(x_EGCM: jax.Array) -> jax.Array:
    """Undoes `remove`, except that the local slots hold nothing of meaning."""
    x_PVDQFCM = _in_shards(x_EGCM, shard_count("expert") - 1)
    gap = jnp.zeros_like(x_PVDQFCM[:, :, :, :1])
    in_place = jnp.concatenate([x_PVDQFCM, gap], _Q)
    shifted = jnp.concatenate([gap, x_PVDQFCM], _Q)
    return _flat(jnp.where(_shard(_Q) < _shard(_P), in_place, shifted))


def _in_shards(x_EGCM: jax.Array, Q: int | None = None) -> jax.Array:
    E, _, C, M = x_EGCM.shape
    P, D = shard_count("expert"), shard_count("expert_group")
    return x_EGCM.reshape(P, E // P, D, Q or P, -1, C, M)


def _flat(x_PVDQFCM: jax.Array) -> jax.Array:
    P, V, *_, C, M = x_PVDQFCM.shape
    return x_PVDQFCM.reshape(P * V, -1, C, M)


def _shard(axis: int) -> jax.Array:
    """The shards' numbers, along P or Q."""
    others = [other for other in range(7) if other != axis]
    return jnp.expand_dims(jnp.arange(shard_count("expert")), others)
