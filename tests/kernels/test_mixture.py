import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe.kernels import formula, mixture
from tests.parity import DTYPES, assert_near, assert_parity, device_for, normal, weight


def experts(count, width, hidden, dtype="float32", activation="relu"):
    wi, wv = (weight(count, width, hidden, dtype=dtype, seed=seed) for seed in (0, 1))
    wo = weight(count, hidden, width, dtype=dtype)
    return formula.Weights(wi, wo, wv if activation == "swiglu" else None, None, activation)


def test_the_reference_weights_each_tokens_own_experts():
    weights, x, weight_NK = experts(3, 6, 8), normal(2, 6), normal(2, 2)

    def served(n, e):
        return np.maximum(x[n] @ weights.wi[e], 0) @ weights.wo[e]

    y = [weight_NK[0] @ [served(0, 2), served(0, 0)], weight_NK[1, 1] * served(1, 1)]
    with jax.default_matmul_precision("highest"):
        found = mixture.reference(weights, x, weight_NK, np.int32([[2, 0], [-1, 1]]))
    assert_near(found, np.array(y), 1e-6)


# Ends of tiles and words; experts with several blocks, and with several tasks.
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["relu", "swiglu"])
@pytest.mark.parametrize("sizes", [(9, 3, 5, 2), (101, 64, 32, 3), (1500, 41, 70, 2)], ids=str)
def test_the_native_mixture(sizes, activation, dtype):
    tokens, width, hidden, k = sizes
    expert_NK = np.random.default_rng(0).choice([-1, 0, 0, 0, 2, 3], (tokens, k))
    inputs = experts(4, width, hidden, dtype, activation), normal(tokens, width, dtype=dtype)
    form = functools.partial(mixture.mix_experts, expert=expert_NK)
    plain = functools.partial(mixture.reference, expert_NK=expert_NK)
    _, (dweights, *_) = assert_parity(
        "native", form, plain, *inputs, normal(tokens, k), dtype=dtype
    )
    assert not any(dw[1].any() for dw in jax.tree.leaves(dweights))


def test_it_has_second_derivatives_and_can_be_mapped():
    weights, x, weight_NK = experts(2, 6, 8, activation="swiglu"), normal(3, 9, 6), normal(9, 2)
    expert_NK = np.random.default_rng(0).integers(-1, 2, (9, 2))

    def results(form):
        def loss(weights, x):
            return jnp.sin(form(weights, x, weight_NK, expert_NK)).sum()

        second = jax.grad(lambda weights: jnp.square(jax.grad(loss, 1)(weights, x[0])).sum())
        return jax.jit(second)(weights), jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(weights, x)

    with device_for("native"):
        assert_near(results(mixture.mix_experts), results(mixture.reference), 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["relu", "swiglu"])
def test_a_nan_stays_with_its_token(activation, dtype):
    x, expert_N1 = normal(4, 6, dtype=dtype), np.zeros((4, 1), int)
    x[2, 3] = np.nan
    with device_for("native"):
        y = mixture.mix_experts(experts(1, 6, 8, dtype, activation), x, expert_N1 + 1, expert_N1)
    assert np.isnan(np.float32(y)).all(1).tolist() == [False, False, True, False]


def test_a_nan_of_an_earlier_call_stays_out_of_the_padding():
    def gradient(hidden, scale):
        weights = jax.tree.map(lambda w: w * scale, experts(1, 32, hidden, activation="swiglu"))
        choices = np.ones((8, 1)), np.zeros((8, 1), int)
        return jax.grad(lambda x: mixture.mix_experts(weights, x, *choices).sum())(normal(8, 32))

    with device_for("native"):
        assert np.isnan(gradient(64, np.nan)).all()
        assert np.isfinite(gradient(33, 1)).all()
