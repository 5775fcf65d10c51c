"""Each way of routing, alone and together, against the loops of `tests.reference`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from gshard_moe.config import RoutingConfig
from gshard_moe.layers import MoE
from gshard_moe.layers.noise import hash_key
from gshard_moe.sharding import make_mesh
from tests import reference
from tests.layers.test_moe import PADDING, X, apply, output_and_gradients
from tests.small import assert_trees_close

pytestmark = pytest.mark.eight_devices

VARIANTS = {
    "top-1": {"top_k": 1},
    "top-3": {"top_k": 3},
    "priority": {"priority": "weight"},
    "shared": {"shared_experts": 2},
    "bias": {"balance": "bias"},
    "swiglu": {"activation": "swiglu"},
}
ALL = {key: value for options in VARIANTS.values() for key, value in options.items()}


def make(activation="relu", shared_experts=0, **routing):
    routing = RoutingConfig(**{"group_size": 16, "second_expert": "all", **routing})
    options = {"routing": routing, "activation": activation, "shared_experts": shared_experts}
    layer = nnx.jit(lambda: MoE(6, 8, 4, **options, rngs=nnx.Rngs(hash_key(0))))()
    if layer.bias is not None:
        layer.bias[...] = jnp.array([0.2, -1.5, 0, 0.1])
    return layer


@pytest.mark.parametrize("options", [*VARIANTS.values(), ALL], ids=[*VARIANTS, "all"])
def test_matches_a_loop_when_tight_and_in_evaluation(options):
    layer = make(capacity_factor=0.5, **options)
    y, stats = apply(layer, X, PADDING)
    assert stats.dropped > 0
    assert_trees_close(y, reference.moe(layer, X, 2 * layer.routing.top_k, PADDING))
    assert not np.allclose(y, reference.moe(make(), X, 4, PADDING), atol=1e-3)
    assert_trees_close(apply(layer, X, PADDING, False)[0], reference.moe(layer, X, 16, PADDING))


def test_all_together_have_the_same_gradients_by_any_dispatch_and_on_a_mesh():
    expected = output_and_gradients(make(capacity_factor=4, dispatch="einsum", **ALL), X, PADDING)
    assert all(np.abs(expected[name]).max() > 0.01 for name in ("wg", "wi", "wv", "wo"))
    with jax.set_mesh(make_mesh("data=2,expert=2,model=2")):
        for factor in 4, None:
            found = output_and_gradients(make(capacity_factor=factor, **ALL), X, PADDING)
            assert_trees_close(found, expected, 3e-5)


def test_the_output_alone_trains_a_top_1_router():
    grads = nnx.jit(nnx.grad(lambda layer: layer(X, train=True)[0].sum()))(make(top_k=1))
    assert np.abs(grads["wg"][...]).min() > 1e-3


def test_masking_leaves_out_whole_outputs_at_its_rate_and_only_in_training():
    layer, x = make(output_masking=0.25), np.tile(X, (16, 1, 1))
    none = np.zeros(x.shape[:2], bool)
    term_GSKM = reference.terms(layer, x, 8, none)
    y, stats = apply(layer, x, key=hash_key(0))
    kept_PK = np.array(list(itertools.product([0, 1], repeat=2)))
    error_GSP = np.abs(kept_PK @ term_GSKM / 0.75 - y[:, :, None]).max(-1)
    assert error_GSP.min(-1).max() < 1e-5
    served_GS = np.abs(term_GSKM).max(-1).min(-1) > 1e-3
    patterns = np.bincount(error_GSP.argmin(-1)[served_GS]) / served_GS.sum()
    assert patterns == pytest.approx([1 / 16, 3 / 16, 3 / 16, 9 / 16], abs=0.04)
    assert stats.tried == 2 * none.size  # a masked choice still takes its slot
    assert_trees_close(apply(layer, x, train=False)[0], reference.moe(layer, x, 16, none))


def test_the_bias_follows_the_load_until_it_is_even():
    layer, x = make(balance="bias", bias_rate=0.02, capacity_factor=4), np.abs(X)
    layer.bias[...], first = jnp.zeros(4), None
    for _ in range(40):
        before, (_, stats) = np.array(layer.bias[...]), apply(layer, x)
        layer.rebalance(stats)
        expert, _, _ = reference.route(x @ layer.wg[...], 16, PADDING & False, bias=before)
        load_E = np.bincount(expert.ravel(), minlength=4)
        assert_trees_close(layer.bias[...], before + 0.02 * np.sign(load_E.mean() - load_E))
        first = load_E if first is None else first
    assert np.abs(first - 32).max() > 24 and np.abs(load_E - 32).max() < 8
    assert "bias" not in nnx.state(layer, nnx.Param)
