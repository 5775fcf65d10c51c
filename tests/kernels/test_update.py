import functools

import jax
import numpy as np
import pytest

from gshard_moe.kernels import update
from gshard_moe.kernels.update import Rule, Step
from tests.parity import assert_near, device_for, normal


def after_steps(form, rule, shape, finite=True):
    """What the weight moved by, and the moments."""
    start = normal(*shape)
    run = jax.jit(functools.partial(update.FORMS[form], rule))
    w, moments = start, update.initial_moments(rule, start)
    for number in 1, 2, 3:
        grad = normal(*shape, seed=number) if finite else np.full_like(start, np.nan)
        w, moments = run(Step(number, 0.5, 0.1, 0.7, finite), w, moments, grad)
    return w - start, moments


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize(
    "shape", [(2, 3, 5, 7), (1, 8, 64, 32), (1, 2, 80, 96), (1, 1, 150, 530)], ids=str
)
def test_the_native_update(name, shape):
    rule = Rule(name, 2, 0.9, 0.98)
    with device_for("native"):
        found, expected = (after_steps(form, rule, shape) for form in ("native", "reference"))
    # Muon's iterations multiply rounding errors by up to 3.4 each.
    assert_near(found, expected, 3e-5 if name == "muon" else 3e-6)


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("form", ["native", "reference"])
def test_a_step_that_is_not_finite_changes_nothing(form, name):
    with device_for(form):
        found = after_steps(form, Rule(name, 1, 0.9, 0.98), (2, 5, 7), finite=False)
    assert not any(x.any() for x in jax.tree.leaves(found))


def test_the_native_global_norm():
    grads = {"a": normal(3), "b": normal(700, 301)}
    expected = np.sqrt(sum(np.square(np.float64(x)).sum() for x in grads.values()))
    with device_for("native"):
        assert float(update.global_norm(grads)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("iterations", [2, 5])
@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (1, 8, 64, 32), (1, 1, 151, 530)], ids=str)
def test_native_muon_in_bfloat16(shape, iterations):
    rule = Rule("muon", 2, 0.9, 0.98, iterations, "bfloat16")
    with device_for("native"):
        found, expected = (after_steps(form, rule, shape) for form in ("native", "reference"))
    assert_near(found, expected, 3e-2)
