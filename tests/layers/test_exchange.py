"""A GPU's exchange in chunks, run on a CPU mesh."""

import jax
import numpy as np
import pytest
from flax import nnx

from gshard_moe.config import RoutingConfig, ShardingConfig
from gshard_moe.kernels import choice
from gshard_moe.layers import MoE
from gshard_moe.layers.noise import hash_key
from gshard_moe.sharding import make_mesh, use_layout
from gshard_moe.sharding.collectives import find_collectives
from tests.small import assert_trees_close

pytestmark = pytest.mark.eight_devices


def run(mesh, layout="gshard", rows=16, **routing):
    """The results with gradients, and the collectives. 16 rows give an expert 1,040 slots."""
    defaults = {"group_size": 256, "capacity_factor": 1.015, "second_expert": "all"}
    config = RoutingConfig(**defaults | routing)
    layer = nnx.jit(lambda: MoE(6, 10, 8, routing=config, rngs=nnx.Rngs(hash_key(0))))()
    graph, state = nnx.split(layer)
    x = np.random.default_rng(0).normal(size=(rows, 256, 6)).astype(np.float32) + 0.3

    def loss(state, x):
        y, _ = nnx.merge(graph, state)(x, train=True)
        return jax.numpy.sin(y).sum() / 64, y

    arguments = jax.device_get(state), x
    devices = jax.devices() if mesh else jax.devices()[:1]
    with jax.set_mesh(make_mesh(mesh, devices=devices)), use_layout(layout):
        compiled = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).lower(*arguments).compile()
        return jax.device_get(compiled(*arguments)), find_collectives(compiled.as_text())


def count(kind, collectives):
    return sum(collective.kind == kind for collective in collectives)


@pytest.fixture
def cut(monkeypatch):
    return lambda chunks: monkeypatch.setattr(choice, "exchange_chunks", lambda: chunks)


@pytest.mark.parametrize(
    ("mesh", "layout", "dispatch", "chunks", "rows"),
    [
        ("expert=8", "gshard", "index", 2, 16),
        ("data=2,expert=4", "gshard", "einsum", 3, 32),
        ("data=2,expert=2,model=2", "gspmd_2d", "index", 2, 32),
    ],
)
def test_chunks_change_no_result_and_add_no_other_collective(
    cut, mesh, layout, dispatch, chunks, rows
):
    expected, whole = run(mesh, layout, rows, dispatch=dispatch)
    cut(chunks)
    found, collectives = run(mesh, layout, rows, dispatch=dispatch)
    assert_trees_close(found, expected)
    assert count("all-to-all", collectives) == chunks * count("all-to-all", whole) == chunks * 4
    assert {c.kind for c in collectives} == {c.kind for c in whole}


def test_few_slots_travel_in_one_piece(cut):
    cut(2)
    assert count("all-to-all", run("expert=8", rows=8)[1]) == 4


def test_rules_that_reorder_the_groups_keep_the_plain_exchange(cut):
    layout = ShardingConfig.checked({"rules": {"group": ["expert", "data"]}})
    _, expected = run("data=2,expert=4", layout, 32)
    cut(2)
    assert run("data=2,expert=4", layout, 32)[1] == expected
