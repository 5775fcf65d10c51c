import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from gshard_moe.config import RoutingConfig
from gshard_moe.errors import UserError
from gshard_moe.layers import MoE
from gshard_moe.layers.noise import hash_key
from gshard_moe.sharding import make_mesh
from gshard_moe.sharding.collectives import find_collectives
from tests import reference
from tests.small import assert_trees_close

pytestmark = pytest.mark.eight_devices

METHODS = ["einsum", "index"]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 16, 6)).astype(np.float32) + 0.5  # the offset unbalances the router
PADDING = RNG.random((4, 16)) < 0.2


def make(experts=4, **routing):
    routing = RoutingConfig(**{"group_size": 16, "second_expert": "all", **routing})
    return nnx.jit(lambda: MoE(6, 8, experts, routing=routing, rngs=nnx.Rngs(hash_key(0))))()


@nnx.jit(static_argnames="train")
def apply(layer, x, padding=None, train=True, key=None):
    return layer(x, padding, train=train, key=key)


@nnx.jit
def output_and_gradients(layer, x, padding):
    def loss(layer, x):
        y, stats = layer(x, padding, train=True)
        return jnp.sin(y.astype(float)).sum() + stats.balance_loss + stats.z_loss, (y, stats)

    (grads, dx), (y, stats) = nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)
    return {"y": y, "stats": stats, "dx": dx, **nnx.to_pure_dict(grads)}


@pytest.mark.parametrize("method", METHODS)
def test_matches_the_reference_layer(method):
    case = json.loads((Path(__file__).parents[1] / "routing/vectors/layer.json").read_text())
    layer = make(group_size=8, capacity_factor=case["capacity"] / 4, dispatch=method)
    for name in "wg", "wi", "wo":
        getattr(layer, name)[...] = jnp.array(case[name])
    y, _ = apply(layer, jnp.array(case["x"]), jnp.array(case["paddings"], bool))
    np.testing.assert_allclose(y, case["y"], atol=1e-5)


@pytest.mark.parametrize(("factor", "capacity"), [(0.125, 1), (1.0, 8), (None, 16)])
def test_methods_match_a_loop_and_each_other_in_gradients(factor, capacity):
    einsum, index = (
        output_and_gradients(make(capacity_factor=factor, dispatch=method), X, PADDING)
        for method in METHODS
    )
    assert_trees_close(index, einsum)
    assert_trees_close(index["y"], reference.moe(make(), X, capacity, PADDING))
    assert (index["stats"].dropped > 0) == (factor is not None)


def test_gradients_match_finite_differences():
    layer = make()
    found = output_and_gradients(layer, X, PADDING)
    for name in "wi", "wo":
        w = getattr(layer, name)
        before, direction = w[...], np.random.default_rng(1).normal(size=w.shape)
        values = []
        for sign in 1, -1:
            w[...] = before + sign * 1e-4 * direction
            values.append(np.sin(reference.moe(layer, X, 8, PADDING)).sum())
        w[...] = before
        expected = (values[0] - values[1]) / 2e-4
        assert (found[name] * direction).sum() == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("method", METHODS)
def test_dropless_training_equals_full_capacity(method):
    dropless, full = (
        output_and_gradients(make(8, capacity_factor=factor, dispatch=method), X, PADDING)
        for factor in (None, 4.0)
    )
    assert_trees_close(dropless, full)


def test_a_dropped_token_gives_zeros():
    y, stats = apply(make(capacity_factor=0.125), np.ones((1, 16, 6), np.float32))
    assert y[0, 0].any() and not y[0, 1:].any()
    assert stats.dropped_fraction == 15 / 16


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_nan_in_padding_changes_nothing(method, dtype):
    layer = make(capacity_factor=0.5, dispatch=method)
    clean = output_and_gradients(layer, X.astype(dtype), PADDING)
    junk = np.where(PADDING[..., None], np.nan, X).astype(dtype)
    assert clean["y"].dtype == dtype
    for a, b in zip(
        *map(jax.tree.leaves, (output_and_gradients(layer, junk, PADDING), clean)), strict=True
    ):
        assert (a == b).all()


def test_evaluation_drops_nothing_when_the_router_has_collapsed():
    layer = make(8, second_expert="random")
    layer.wg[...] = jnp.zeros((6, 8))
    y, stats = apply(layer, X, train=False)
    assert stats.dropped == 0
    assert_trees_close(y, reference.moe(layer, X, 16, np.zeros((4, 16), bool)))
    assert_trees_close(apply(layer, X[2, 5:12], train=False)[0], y[2, 5:12])


def test_evaluation_may_have_a_capacity():
    y, _ = apply(make(eval_capacity_factor=0.25), X, PADDING, train=False)
    assert_trees_close(y, reference.moe(make(), X, 2, PADDING))


def test_only_training_is_random():
    layer = make(second_expert="random")
    for train in True, False:
        a, b = (apply(layer, X, train=train, key=jax.random.key(seed))[0] for seed in (0, 1))
        assert (a == b).all() != train
    with pytest.raises(UserError, match="needs a key"):
        layer(X, train=True)


@pytest.mark.parametrize("factor", [1.0, None])
def test_a_mesh_changes_nothing_even_when_groups_do_not_divide(factor):
    x, padding = X[:3, :13], PADDING[:3, :13]
    expected = output_and_gradients(make(capacity_factor=factor), x, padding)
    with jax.set_mesh(make_mesh("data=2,expert=2,model=2")):
        assert_trees_close(output_and_gradients(make(capacity_factor=factor), x, padding), expected)


def test_index_dispatch_costs_the_same_for_any_number_of_experts():
    def cost(experts):
        layer = nnx.eval_shape(lambda: MoE(64, 128, experts, rngs=nnx.Rngs(0)))
        graph, state = nnx.split(layer)

        def forward(state, x):
            return nnx.merge(graph, state)(x, train=True, key=hash_key(0))[0]

        compiled = jax.jit(forward).lower(state, np.zeros((2, 1024, 64), np.float32)).compile()
        return compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes

    assert cost(64) == pytest.approx(cost(4), rel=0.35)


@pytest.mark.parametrize("mesh", ["expert=8", "data=2,expert=4", "data=8"])
def test_dropless_is_exact_on_a_mesh_when_two_experts_take_everything(mesh):
    def result(factor):
        layer = make(16, capacity_factor=factor)
        layer.wg[...] = layer.wg[...] * 0.01 + np.eye(16)[[4, 5] * 3]
        return output_and_gradients(layer, np.abs(X), PADDING)

    expected = result(8.0)
    assert (np.abs(expected["wi"]).sum((1, 2)) > 0).sum() == 2
    with jax.set_mesh(make_mesh(mesh)):
        assert_trees_close(result(None), expected)


def test_dropless_buffers_do_not_grow_with_the_experts():
    def exchanged(experts):
        graph, state = nnx.split(nnx.eval_shape(lambda: MoE(64, 8, experts, rngs=nnx.Rngs(0))))
        forward = jax.jit(lambda state, x: nnx.merge(graph, state)(x)[0])
        with jax.set_mesh(make_mesh("expert=8")):
            text = forward.lower(state, np.zeros((8, 1024, 64), np.float32)).compile().as_text()
        return [c.shapes for c in find_collectives(text) if c.kind == "all-to-all"]

    assert exchanged(8) == exchanged(128) != []
