import functools

import jax
import numpy as np
import pytest

from gshard_moe.kernels import gate, gather
from tests.parity import DTYPES, assert_near, device_for, normal


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_native_gathers(dtype):
    index = np.random.default_rng(0).integers(-2, 44, (600, 3))  # some are out of range
    x, y = normal(40, 21, dtype=dtype), normal(600, 21, dtype=dtype)

    with device_for("native"):
        inputs = x, index, normal(600, 3)
        rounding = 1e-6 if dtype == "float32" else 1e-3
        assert_near(gather.native_mix(*inputs), gather.reference_mix(*inputs), rounding)
        inputs = x, index[:, 0], y
        assert_near(gather.native_dots(*inputs), gather.reference_dots(*inputs), 1e-6)


@pytest.mark.parametrize(("tokens", "experts", "k"), [(1, 2, 2), (301, 8, 1), (64, 37, 3)])
def test_the_native_gate(tokens, experts, k):
    logits, bias = 3 * normal(2, tokens, experts), normal(experts) / 50
    logits[1, 0], bias[:2] = 0, 0.1  # a tie

    def results(form):
        found = form(logits, bias, k)

        def real_parts(logits):
            return [x for x in form(logits, bias, k) if x.dtype == np.float32]

        y, pullback = jax.vjp(real_parts, logits)
        tangents = jax.jvp(real_parts, (logits,), (normal(*logits.shape, seed=1),))[1]
        return found.expert_GSK, (y, tangents, pullback([normal(*x.shape, seed=2) for x in y]))

    with device_for("native"):
        found, expected = (
            jax.jit(functools.partial(results, form))()
            for form in (gate.native_top_k, gate.reference_top_k)
        )
    np.testing.assert_array_equal(found[0], expected[0])
    assert found[0][1, 0, 0] == 0
    assert_near(found[1], expected[1], 3e-6)


def test_the_native_queues():
    expert = np.random.default_rng(0).integers(-1, 5, (3, 70))
    with device_for("native"):
        found, expected = gate.native_queues(expert, 6), gate.reference_queues(expert, 6)
    jax.tree.map(np.testing.assert_array_equal, found, expected)
