"""What a stack keeps for the backward pass, and how it loops, change no gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe.kernels import choice
from gshard_moe.layers.stack import scan
from gshard_moe.routing.dispatch import exchange
from tests import small
from tests.training.test_step import program, step

pytestmark = pytest.mark.eight_devices

# With experts in every layer, each stack is a loop of two periods.
MODEL = "model.moe_every=1"


def all_to_alls(collectives):
    return sum(collective.kind == "all-to-all" for collective in collectives)


@pytest.mark.parametrize(("remat", "count"), [("true", 12), ("exchanges", 8), ("products", 8)])
@pytest.mark.slow
def test_a_remat_policy_changes_no_gradient_and_may_spare_all_to_alls(remat, count):
    found, collectives = step("expert=8", MODEL, f"model.remat={remat}")
    small.assert_trees_close(found, step("expert=8", MODEL)[0], 2e-6)
    assert all_to_alls(collectives) == count


@pytest.mark.parametrize(
    ("mesh", "more"),
    [
        ("expert=8", ()),
        ("stage=2,expert=4", ("sharding.layout=pipeline", "model.routing.dispatch=einsum")),
    ],
)
@pytest.mark.slow
def test_chunks_are_kept_too(monkeypatch, mesh, more):
    overrides = MODEL, *more
    expected, whole = step(mesh, *overrides)
    monkeypatch.setattr(choice, "exchange_chunks", lambda: 2)
    monkeypatch.setattr(exchange, "FEWEST_SLOTS", 0)
    uncached = step.__wrapped__
    found, collectives = uncached(mesh, *overrides, "model.remat=exchanges")
    small.assert_trees_close(found, expected, 2e-6)
    assert all_to_alls(collectives) == all_to_alls(whole) + 8  # the second chunk's


@pytest.mark.slow
def test_each_policy_repeats_fewer_products_than_the_last():
    def products(remat):
        text = program("expert=8", MODEL, f"model.remat={remat}").lower().as_text()
        return text.count("stablehlo.dot_general")

    assert products("true") > products("exchanges") > products("products") > products("false")


@pytest.mark.parametrize(("count", "loops"), [(1, False), (3, False), (4, True)])
def test_a_short_scan_is_unrolled(monkeypatch, count, loops):
    def body(carry, x):
        return jnp.sin(carry * x["scale"]) + x["shift"], [carry.sum()]

    def results(scan):
        def total(xs):
            carry, ys = scan(body, jnp.ones(2), xs)
            return carry.sum(), ys

        return jax.jit(jax.value_and_grad(total, has_aux=True))

    monkeypatch.setattr(choice, "unrolled_layers", lambda: 3)
    xs = {"scale": np.arange(2.0 * count).reshape(count, 2), "shift": np.arange(1.0 * count)}
    small.assert_trees_close(results(scan)(xs), results(jax.lax.scan)(xs))
    assert ("stablehlo.while" in results(scan).lower(xs).as_text()) == loops
