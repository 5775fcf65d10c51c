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


@pytest.mark.parametrize("form", ["native", "reference"])
def test_muon_that_moves_every_third_step_keeps_its_momentum_meanwhile(form, monkeypatch):
    monkeypatch.setattr(update.choice, "update", lambda _: form)
    start = normal(2, 5, 7)

    def history(every, rates):
        rule = Rule("muon", 1, 0.9, 0.98, every=every)
        run = jax.jit(functools.partial(update.update, rule))
        states = [(start, update.initial_moments(rule, start))]
        for number, rate in enumerate(rates, 1):
            grad = normal(2, 5, 7, seed=number)
            states.append(run(Step(number, rate, 0.1, 0.7, True), *states[-1], grad))
        return states[1:]

    with device_for(form):
        found, expected = history(3, [0.5] * 4), history(1, [0, 0, 1.5, 0])
    assert_near(found, expected, 1e-6)
    assert [np.array_equal(w, start) for w, _ in found] == [True, True, False, False]


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("form", ["native", "reference"])
def test_moments_in_bfloat16(form, name):
    rule, shape = Rule(name, 1, 0.9, 0.98), (2, 40, 70)
    with device_for(form):
        found = after_steps(form, rule._replace(moments="bfloat16"), shape)
        assert_near(found, after_steps("reference", rule, shape), 1e-2)
    assert {x.dtype.name for x in found[1].values()} == {"bfloat16"}


@pytest.mark.parametrize("form", ["native", "reference"])
def test_a_moment_in_bfloat16_decays_by_less_than_its_last_bit(form):
    rule = Rule("adamw", 0, 0.9, 0.999, moments="bfloat16")
    w, start = normal(500), np.abs(normal(500, dtype="bfloat16"))
    state = w, {"mu": start, "nu": start}
    with device_for(form):
        run = jax.jit(functools.partial(update.FORMS[form], rule))
        for number in range(1, 501):
            state = run(Step(number, 0.0, 0.0, 1.0, True), *state, 0 * w)
    left = np.float32(state[1]["nu"]) / np.float32(start)
    assert left.mean() == pytest.approx(0.999**500, rel=0.01) and left.max() < 0.8
