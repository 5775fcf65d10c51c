import functools

import jax
import numpy as np
import pytest

from gshard_moe.kernels import gate, gather
from tests.parity import DTYPES, assert_near, assert_parity, device_for, normal


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_native_gathers(dtype):
    index = np.random.default_rng(0).integers(-2, 44, (600, 3))  # some are out of range
    x, y = normal(40, 21, dtype=dtype), normal(600, 21, dtype=dtype)

    def compare(picked, plain, index, *inputs):
        forms = (lambda a, b, form=form: form(a, index, b) for form in (picked, plain))
        assert_parity("native", *forms, *inputs, dtype=dtype)

    compare(gather.mix_rows, gather.reference_mix, index, x, normal(600, 3))
    compare(gather.row_dots, gather.reference_dots, index[:, 0], x, y)
    with device_for("native"):
        exact = np.float32(x), index, normal(600, 3)
        assert_near(gather.native_mix(*exact), gather.reference_mix(*exact), 1e-6)
        exact = np.float32(x), index[:, 0], np.float32(y)
        assert_near(gather.native_dots(*exact), gather.reference_dots(*exact), 1e-6)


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
