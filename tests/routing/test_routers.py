"""Routing by language, expert choice and conditional routing, in one layer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from gshard_moe import UserError
from gshard_moe.config import RoutingConfig
from gshard_moe.layers import MoE
from gshard_moe.routing import Languages
from gshard_moe.routing.stacks import stack_config
from gshard_moe.sharding import make_mesh
from tests import small

pytestmark = pytest.mark.eight_devices

X_BLM = np.random.default_rng(0).normal(size=(8, 32, 6)).astype(np.float32)
PADDING_BL = np.tile(np.arange(32) >= 28, (8, 1))
LANGUAGES = Languages(np.arange(8)[:, None] % 2 + 1, np.arange(8)[:, None] // 4 + 2)
ROUTERS = {
    "task": {"by": "target_lang"},
    "expert_choice": {"router": "expert_choice"},
    "conditional": {"router": "conditional", "options": {"budget": 0.3}},
}


def layer(shared=0, **routing):
    usual = {"group_size": 32, "capacity_factor": None, "second_expert": "all"}
    config = RoutingConfig(**usual | {"languages": ("de", "en", "fr")} | routing)
    return MoE(6, 10, 8, routing=config, shared_experts=shared, rngs=nnx.Rngs(0))


@nnx.jit(static_argnames="train")
def apply(moe, x_BLM=X_BLM, train=False):
    return moe(x_BLM, PADDING_BL, train=train, languages=LANGUAGES)


def each_expert(moe):
    hidden_BLEH = np.maximum(np.einsum("blm,emh->bleh", X_BLM, moe.wi[...]), 0)
    return np.einsum("bleh,ehm->blem", hidden_BLEH, moe.wo[...])


def assert_output(y_BLM, moe, weight_BLE):
    expected_BLM = np.einsum("blem,ble->blm", each_expert(moe), weight_BLE)
    np.testing.assert_allclose(y_BLM, expected_BLM * ~PADDING_BL[..., None], atol=1e-5)


@pytest.mark.parametrize(("by", "side"), [("source_lang", 0), ("target_lang", 1)])
def test_a_language_alone_decides_the_route(by, side):
    moe = layer(by=by)
    logits_B1E = (moe.router.language_embedding[...] @ moe.wg[...])[LANGUAGES[side]]
    is_chosen_B1E = logits_B1E >= np.sort(logits_B1E)[..., -2:-1]
    weight_B1E = jax.nn.softmax(logits_B1E, where=is_chosen_B1E)
    assert_output(apply(moe)[0], moe, np.repeat(weight_B1E, 32, 1))


def test_each_expert_takes_its_best_share_of_the_real_tokens():
    moe = layer(router="expert_choice", options={"most_experts": 8})
    y_BLM, stats = apply(moe, train=True)
    assert stats.load.tolist() == [8 * 7] * 8  # 28 tokens, 2 choices each, over 8 experts
    prob_BLE = np.where(PADDING_BL[..., None], 0, jax.nn.softmax(X_BLM @ moe.wg[...]))
    assert_output(y_BLM, moe, prob_BLE * (prob_BLE >= np.sort(prob_BLE, 1)[:, -7:-6]))


def test_learnt_thresholds_route_as_training_does_but_without_the_batch():
    moe = layer(router="expert_choice", group_size=256)
    optimizer = nnx.Optimizer(moe, optax.adam(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(moe, optimizer):
        grads = nnx.grad(lambda moe: apply(moe, train=True)[1].loss_sums["threshold"])(moe)
        optimizer.update(moe, grads)

    wanted_E, gate = apply(moe, train=True)[1].load, np.array(moe.wg[...])
    assert np.abs(apply(moe)[1].load - wanted_E).max() > 20
    for _ in range(200):
        step(moe, optimizer)
    y_BLM, stats = apply(moe)
    np.testing.assert_allclose(stats.load, wanted_E, atol=2)
    np.testing.assert_array_equal(moe.wg[...], gate)

    others_BLM = np.concatenate([X_BLM[:1], 3 * X_BLM[1:]])
    np.testing.assert_array_equal(apply(moe, others_BLM)[0][0], y_BLM[0])
    in_training = [apply(moe, x, train=True)[0][0] for x in (X_BLM, others_BLM)]
    assert not np.allclose(*in_training, atol=1e-3)


def test_the_conditional_gate_mixes_the_shared_expert_with_the_others():
    moe, plain = layer(1, **ROUTERS["conditional"]), layer(1)
    moe.router.gate[...] *= 30
    share_BL1 = jax.nn.sigmoid(X_BLM @ moe.router.gate[...])[..., None]
    shared_BLM = plain.shared(jnp.asarray(X_BLM))
    expected_BLM = share_BL1 * (apply(plain)[0] - shared_BLM) + (1 - share_BL1) * shared_BLM
    y_BLM, stats = apply(moe)
    np.testing.assert_allclose(y_BLM[:, :28], expected_BLM[:, :28], atol=1e-5)
    assert share_BL1.std() > 0.2
    assert stats.loss_sums["budget"] == pytest.approx(0.1 * np.abs(share_BL1[:, :28] - 0.3).sum())


@pytest.mark.parametrize("name", ROUTERS)
def test_a_mesh_changes_no_gradient(name):
    def gradient():
        def loss(moe):
            y_BLM, stats = moe(X_BLM, PADDING_BL, train=True, languages=LANGUAGES)
            return jnp.square(y_BLM).mean() + sum(stats.loss_sums.values())

        return jax.device_get(nnx.to_pure_dict(nnx.jit(nnx.grad(loss))(moe)))

    moe = layer(1, capacity_factor=2.0, **ROUTERS[name])
    expected = gradient()
    assert all(np.any(grad) for grad in jax.tree.leaves(expected))
    with jax.set_mesh(make_mesh("data=2,expert=4")):
        small.assert_trees_close(gradient(), expected)


def test_each_stack_has_its_own_routing():
    model = small.config(
        "model.routing={router: expert_choice, options: {most_experts: 3}, decoder_by: target_lang}"
    ).model
    encoder, decoder = (stack_config(model, stack).routing for stack in ("encoder", "decoder"))
    assert (encoder.router, encoder.by, encoder.capacity_factor) == ("expert_choice", "token", 1)
    assert (decoder.router, decoder.by, decoder.capacity_factor) == ("top_k", "target_lang", None)
    assert not decoder.options


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("routing.router=expert_choice experts_in=decoder", "can only serve an encoder"),
        ("routing.router=expert_choice routing.by=source_lang", "neither route by language"),
        ("routing.router=expert_choice routing.options.most_experts=1", "from top_k up"),
        ("routing.router=conditional", "needs model.shared_experts"),
        ("routing.router=conditional shared_experts=1 routing.options.budget=2", "from 0 to 1"),
        ("routing.by=target_lang routing.balance=bias", "set balance to loss"),
        ("experts_in=encoder encoder_layers=1", "none would hold experts"),
    ],
)
def test_what_cannot_work_is_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        small.model(*(f"model.{override}" for override in overrides.split()))
