"""Dropless routing across devices: the first round, and the later ones of an uneven load."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from gshard_moe.config import RoutingConfig
from gshard_moe.kernels import choice
from gshard_moe.kernels.formula import Weights
from gshard_moe.kernels.grouped import grouped_experts
from gshard_moe.layers import MoE
from gshard_moe.layers.noise import hash_key
from gshard_moe.routing import Routing
from gshard_moe.routing.dispatch import dropless, exchange
from gshard_moe.sharding import make_mesh, use_layout
from gshard_moe.sharding.collectives import count_collectives
from tests.small import assert_trees_close
from tests.training.test_layouts import MODEL
from tests.training.test_step import step

pytestmark = pytest.mark.eight_devices

LATER = 6  # all-to-alls in the loops: there and back, forward, again, and backward


@pytest.fixture
def in_chunks(monkeypatch):
    """As on GPUs, for any number of slots."""
    monkeypatch.setattr(choice, "exchange_chunks", lambda: 2)
    monkeypatch.setattr(exchange, "FEWEST_SLOTS", 0)


@functools.cache
def run(mesh, layout="gshard", kept=None):
    """The results with gradients, and the collectives. Most tokens want the same two experts."""
    config = RoutingConfig(group_size=16, capacity_factor=None, second_expert="all")
    layer = nnx.jit(lambda: MoE(6, 10, 16, routing=config, rngs=nnx.Rngs(hash_key(0))))()
    layer.wg[...] += 0.4 * np.eye(16)[[4, 5] * 3]
    graph, state = nnx.split(layer)
    x = np.random.default_rng(0).normal(size=(16, 16, 6)).astype(np.float32) + 1

    def loss(state, x):
        y, stats = nnx.merge(graph, state)(x, train=True)
        return jnp.sin(y).sum() / 16, (y, stats.load)

    if kept is not None:
        loss = jax.checkpoint(loss, policy=jax.checkpoint_policies.save_only_these_names(*kept))
    arguments = jax.device_get(state), x
    devices = jax.devices() if mesh else jax.devices()[:1]
    with jax.set_mesh(make_mesh(mesh, devices=devices)), use_layout(layout):
        compiled = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).lower(*arguments).compile()
        return jax.device_get(compiled(*arguments)), count_collectives(compiled.as_text())


@pytest.mark.parametrize(
    ("mesh", "layout", "kept", "all_to_alls"),
    [
        ("expert=8", "gshard", None, 8 + LATER),
        ("data=2,expert=4", "gshard", ("exchange",), 8 + LATER + 2),  # the loss needs `y` again
        ("data=2,expert=2,model=2", "gspmd_2d", None, 8 + LATER),
    ],
)
def test_chunks_and_later_rounds_change_no_result(in_chunks, mesh, layout, kept, all_to_alls):
    expected, _ = run(None)
    _, (_, load_E) = expected
    assert load_E[:8].sum() > dropless.SLACK / 2 * load_E.sum() and load_E[8:].any()
    found, collectives = run(mesh, layout, kept)
    assert_trees_close(found, expected)
    assert collectives["all-to-all"] == all_to_alls


def test_bfloat16_rows_find_an_expert_whose_number_it_cannot_hold():
    E = 2048
    wo_EHM = np.arange(E, dtype=np.float32).reshape(E, 1, 1) % 251
    weights = Weights(jnp.ones((E, 1, 1), jnp.bfloat16), jnp.asarray(wo_EHM, jnp.bfloat16))
    expert_GSK = jnp.int32([0, 257, 1023, 1024, 1543, 2047]).reshape(2, 3, 1)
    routing = Routing(expert_GSK, expert_GSK, jnp.ones((2, 3, 1)), None, None)
    serve = jax.jit(functools.partial(dropless.serve_all, grouped_experts))
    with jax.set_mesh(make_mesh("expert=2", devices=jax.devices()[:2])):
        y_GSM = serve(weights, np.ones((2, 3, 1), jnp.bfloat16), routing)
    np.testing.assert_array_equal(np.float32(y_GSM), expert_GSK % 251)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "mesh", "remat"),
    [
        ("pipeline", "stage=2,expert=2,model=2", "exchanges"),
        ("sequence", "sequence=2,expert=4", "products"),
    ],
)
def test_a_step_in_many_rounds_gives_the_gradients_of_one_device(
    in_chunks, monkeypatch, layout, mesh, remat
):
    monkeypatch.setattr(dropless, "SLACK", 0.4)
    model = *MODEL, "model.routing.capacity_factor=null"
    (grads, metrics), _ = step(mesh, *model, f"sharding.layout={layout}", f"model.remat={remat}")
    expected, _ = step(None, *model)
    assert_trees_close(grads, expected[0], 2e-6)
    assert_trees_close(metrics, expected[1])
