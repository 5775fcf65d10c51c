import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gshard_moe.config import OptimizerConfig
from gshard_moe.training.optimizer import Optimizer
from tests.small import assert_trees_close

RNG = np.random.default_rng(0)
# More experts than rows or columns, of very different scales; one gets no tokens.
WEIGHT = (RNG.normal(size=(2, 7, 3, 5)) * np.arange(1, 8)[:, None, None]).astype(np.float32)
GRADS = (RNG.normal(size=(3, 2, 7, 3, 5)) * np.arange(7)[:, None, None] ** 2).astype(np.float32)


def ours(**settings):
    optimizer = Optimizer(
        OptimizerConfig(**settings), {"w": ("layer", "expert", "expert_embed", "mlp")}
    )
    weights = {"w": WEIGHT}
    state, update = optimizer.init(weights), jax.jit(optimizer.update)
    for step, grad in enumerate(GRADS, 1):
        weights, state = update(weights, state, {"w": grad}, np.linalg.norm(grad), 0.1, step)
    return weights["w"]


def with_optax(optimizer, w, grads):
    state = optimizer.init(w)
    for grad in grads:
        update, state = optimizer.update(grad, state, w)
        w += update
    return w


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("adafactor", optax.adafactor(0.1, min_dim_size_to_factor=2)),
        ("muon", optax.contrib.muon(0.1, consistent_rms=0.2)),
    ],
)
def test_a_stack_of_experts_is_updated_like_separate_matrices(name, plain):
    found = ours(name=name, clip_norm=None)
    separately = jax.jit(lambda w, grads: with_optax(plain, w, grads))
    for at in np.ndindex(2, 7):
        assert_trees_close(found[at], separately(WEIGHT[at], GRADS[:, *at]), 1e-4)


def test_adamw_with_clipping():
    plain = optax.chain(optax.clip_by_global_norm(2), optax.adamw(0.1, b2=0.98, weight_decay=0.3))
    expected = jax.jit(lambda: with_optax(plain, jnp.asarray(WEIGHT), GRADS))()
    assert_trees_close(ours(clip_norm=2, weight_decay=0.3), expected)


def test_experts_and_embeddings_may_have_rates_of_their_own():
    config = OptimizerConfig(expert_rate=0.25, embedding_rate=2, clip_norm=None)
    axes = {"dense": (None, "mlp"), "expert": ("expert", "mlp"), "table": ("vocab", None)}
    optimizer = Optimizer(config, axes)
    ones = dict.fromkeys(optimizer.axes, jnp.ones((2, 3)))
    weights, _ = optimizer.update(ones, optimizer.init(ones), ones, 1, 0.4, 1)
    assert_trees_close(weights, {"dense": 0.6, "expert": 0.9, "table": 0.2})


def test_experts_may_have_fewer_of_muons_iterations():
    axes = {"dense": (None, "mlp"), "expert": ("expert", None, "mlp")}
    optimizer = Optimizer(OptimizerConfig(name="muon", expert_iterations=2, clip_norm=None), axes)
    w, grad = WEIGHT[0, 1], GRADS[0, 0, 1]
    weights, grads = {"dense": w, "expert": w[None]}, {"dense": grad, "expert": grad[None]}
    found, _ = optimizer.update(weights, optimizer.init(weights), grads, 1, 0.1, 1)

    def after(iterations):
        muon = optax.contrib.scale_by_muon(ns_steps=iterations)
        return w - 0.1 * 0.2 * 5**0.5 * muon.update(grad, muon.init(w))[0]

    assert_trees_close(found, {"dense": after(5), "expert": after(2)[None]})
