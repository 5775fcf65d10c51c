"""A mesh, microbatches or rematerialisation change speed, never results."""

import functools
import math

import jax
import numpy as np
import pytest

from gshard_moe.sharding import make_mesh
from gshard_moe.sharding.collectives import find_collectives
from gshard_moe.sharding.mesh import parse_mesh
from gshard_moe.training.step import TrainStep
from tests import small

pytestmark = pytest.mark.eight_devices

FIRST = np.int32(1), np.float32(1e-4)  # step, and its rate
MESHES = ["expert=8", "data=2,expert=4", "data=2,expert=2,model=2"]


def program(mesh, *overrides):
    count = math.prod(parse_mesh(mesh).values()) if mesh else 1
    devices = make_mesh(mesh, devices=jax.devices()[:count])
    return TrainStep(small.config(*overrides), small.VOCAB, devices)


def placed(program, batch):
    row_AB = program.row_AB
    arrays = {k: np.where(row_AB[..., None] < 0, 0, v[row_AB]) for k, v in batch.items()}
    return jax.device_put(arrays, program.batch_shape.sharding)


@functools.cache
def initial_weights():
    return jax.device_get(program(None).initial_state().weights)


@functools.cache
def step(mesh, *overrides):
    """One real step. Without clipping or decay, Adam's first moment is the raw gradient."""
    under_test = program(
        mesh, "train.optimizer.beta1=0", "train.optimizer.clip_norm=null", *overrides
    )
    update = under_test.compile()
    state, metrics = update(under_test.initial_state(), placed(under_test, small.batch()), *FIRST)
    grads = jax.tree.map(lambda _, moments: moments["mu"], state.weights, state.optimizer)
    return jax.device_get((grads, metrics)), find_collectives(update.as_text())


@pytest.mark.parametrize("dispatch", ["einsum", "index"])
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.slow
def test_a_mesh_gives_the_gradients_of_one_device_and_moves_only_tokens(mesh, dispatch):
    (grads, metrics), collectives = step(mesh, f"model.routing.dispatch={dispatch}")
    expected, none = step(None)
    assert metrics["dropped_fraction"] > 0 and not none
    assert all(np.abs(grad).max() > 1e-4 for grad in jax.tree.leaves(grads))
    small.assert_trees_close(grads, expected[0], 2e-6)
    small.assert_trees_close(metrics, expected[1])

    # Two MoE layers, there and back, forward and backward.
    assert sum(c.kind == "all-to-all" for c in collectives) == 8
    gathered = [c for c in collectives if c.kind == "all-gather"]
    assert not [c for c in gathered if c.largest >= 32 * 16], gathered


@pytest.mark.parametrize("change", ["train.microbatches=4", "model.remat=true"])
@pytest.mark.slow
def test_saving_memory_changes_no_gradient_or_metric(change):
    small.assert_trees_close(step(None, change)[0], step(None)[0], 2e-6)


@pytest.mark.slow
def test_a_batch_with_fewer_groups_than_devices_is_padded():
    few = "model.routing.group_size=128"
    small.assert_trees_close(step("expert=8", few)[0], step(None, few)[0], 2e-6)


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_state_is_born_sharded_with_the_values_of_one_device(optimizer):
    state = program("data=2,expert=4", f"train.optimizer.name={optimizer}").initial_state()
    small.assert_trees_close(state.weights, initial_weights(), 1e-7)
    leaves = jax.tree.leaves_with_path(state)
    experts = [x for path, x in leaves if x.shape[:2] == (1, 8) and "wg" not in str(path)]
    assert len(experts) >= 12
    for x in experts:
        assert math.prod(x.sharding.shard_shape(x.shape)) == x.size // 4


def test_a_step_that_is_not_finite_changes_nothing():
    under_test = program(None, "train.optimizer.beta1=0", "train.optimizer.clip_norm=null")
    state = under_test.initial_state()
    state.weights["decoder"]["norm"]["scale"] *= 1e38
    before = jax.tree.map(np.array, state)
    after, metrics = under_test.compile()(state, placed(under_test, small.batch()), *FIRST)
    assert not metrics["finite"]
    small.assert_trees_close(after, before, 0)


@pytest.mark.slow
def test_balancing_by_bias_moves_only_the_bias_and_adds_no_loss():
    overrides = "model.routing.balance=bias", "model.routing.z_weight=0", "train.microbatches=2"
    under_test = program("expert=8", *overrides, "train.optimizer.weight_decay=0.1")
    batch = placed(under_test, small.batch())
    state, metrics = under_test.compile()(under_test.initial_state(), batch, *FIRST)
    assert metrics["loss"] == metrics["cross_entropy"] and metrics["balance_loss"] > 0
    assert metrics["min_load"] < 1 < metrics["max_load"]
    biases = [w for path, w in jax.tree.leaves_with_path(state.weights) if "'bias'" in str(path)]
    assert [{round(float(b), 7) for b in bias.ravel()} - {0} for bias in biases] == [
        {-1e-3, 1e-3}
    ] * 2
