import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe.errors import UserError
from gshard_moe.sharding import constrain, make_mesh, manual, mesh_split, replicate, shard, split

pytestmark = pytest.mark.eight_devices

X = np.arange(3 * 16 * 64, dtype=np.float32).reshape(3, 16, 64)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize(
    ("annotate", "part"),
    [
        (replicate, (3, 16, 64)),
        (lambda x: split(x, 1, 8), (3, 2, 64)),
        (lambda x: split(x, -1, 4), (3, 16, 16)),
        (lambda x: shard(x, np.arange(8).reshape(1, 2, 4)), (3, 8, 16)),
        (lambda x: mesh_split(x, np.arange(8).reshape(2, 4), [-1, 1, 0]), (3, 4, 32)),
    ],
)
def test_annotations_place_parts_and_keep_values(wrap, annotate, part):
    with jax.set_mesh(make_mesh("data=2,expert=4")):
        y = wrap(annotate)(jnp.asarray(X))
    assert {piece.data.shape for piece in y.addressable_shards} == {part}
    np.testing.assert_array_equal(y, X)


def test_shard_follows_the_order_of_the_assignment():
    y = shard(jnp.arange(8), [3, 2, 1, 0, 7, 6, 5, 4])
    assert {piece.device.id: piece.data.item() for piece in y.addressable_shards}[3] == 0


def test_uneven_parts_keep_values():
    with jax.set_mesh(make_mesh("expert=8")):
        np.testing.assert_array_equal(jax.jit(lambda x: split(x, 0, 8) * 2)(X), X * 2)


def test_annotations_do_nothing_without_a_mesh():
    x = jnp.asarray(X)
    assert replicate(x) is split(x, 0, 4) is constrain(x, "batch", None, "mlp") is x


def test_a_manual_region_sees_one_part():
    region = manual(lambda x: x * 0 + len(x), [("batch",)], ("batch",))
    with jax.set_mesh(make_mesh("data=2,expert=2,model=2")):
        assert jax.jit(region)(jnp.zeros(12)).tolist() == [3] * 12


@pytest.mark.parametrize(
    ("annotate", "message"),
    [
        (lambda x: split(x, 3), "dimension 3"),
        (lambda x: split(x, 1, 3), "multiply to 3"),
        (lambda x: shard(x, [[[0, 0]]]), "distinct"),
        (lambda x: mesh_split(x, [0, 1], [0, 0, -1]), "at most once"),
        (lambda x: constrain(x, "bach", None, None), "Did you mean 'batch'"),
        (lambda x: constrain(x, None, "heads", "mlp"), "both 'heads' and 'mlp'"),
    ],
)
def test_mistakes_fail_at_once(annotate, message):
    with jax.set_mesh(make_mesh()), pytest.raises(UserError, match=message):
        annotate(jnp.asarray(X))


@pytest.mark.parametrize(("experts", "spread"), [(1, 1), (3, 1), (4, 4), (12, 4), (64, 8)])
def test_default_mesh_spreads_experts(experts, spread):
    shape = make_mesh(num_experts=experts).shape
    assert (shape["data"], shape["expert"]) == (8 // spread, spread)
