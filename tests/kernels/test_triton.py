"""Triton's grouped products: in Pallas's interpreter, and on a GPU if there is one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from gshard_moe.kernels import choice, grouped, triton
from gshard_moe.kernels.low_rank import Adapted
from tests.kernels.test_products import KINDS, cast, experts
from tests.parity import DTYPES, assert_near, assert_parity, device_for, normal, weight

# The rows of each expert, those after the last, the width and the hidden width.
SIZES = {
    "training": ([270, 0, 1, 128], 140, 200, 136),
    "decoding": ([0, 2, 0, 0, 1, 0, 0, 1], 0, 24, 7),
}


@pytest.fixture(params=["interpreted", "triton"])
def form(request, monkeypatch):
    if request.param == "interpreted":
        monkeypatch.setattr(pl, "pallas_call", functools.partial(pl.pallas_call, interpret=True))
    elif choice.grouped(jnp.float32) != "triton":
        pytest.skip("needs a GPU from Ampere on")
    return request.param


def with_counts(count_E):
    return (
        functools.partial(grouped.FORMS[name], count_E=jnp.int32(count_E))
        for name in ("triton", "reference")
    )


@pytest.mark.parametrize(
    ("size", "dtype", "kind"),
    [
        *((size, dtype, "relu") for size in SIZES for dtype in DTYPES),
        *(("training", "bfloat16", kind) for kind in KINDS[1:]),
    ],
)
def test_against_the_reference(form, size, dtype, kind):
    count_E, spare, width, hidden = SIZES[size]
    used = sum(count_E)
    weights = experts(len(count_E), width, hidden, dtype, kind)
    x = normal(used + spare, width, dtype=dtype)
    function, plain = with_counts(count_E)
    y, (dweights, dx) = assert_parity(form, cast(function), plain, weights, x, dtype=dtype)
    assert not y[used:].any() and not dx[used:].any()
    assert not any(dw[count_E.index(0)].any() for dw in jax.tree.leaves(dweights))


def test_adapters_are_narrower_than_any_tile(form):
    weights = experts(3, 40, 24, "float32")
    weights = jax.tree.map(lambda w: Adapted(w, weight(*w.shape[:2], 4), w[:, :4]), weights)
    assert_parity(form, *with_counts([20, 3, 9]), weights, normal(32, 40))


def test_a_nan_passes_the_relu_and_stays_with_its_expert(form):
    weights, x = experts(2, 6, 8, "float32"), normal(5, 6)
    x[2, 3] = np.nan
    function, _ = with_counts([2, 3])
    with device_for(form):
        y, pullback = jax.vjp(function, weights, x)
        dweights, _ = pullback(jnp.ones_like(y))
    assert np.isnan(y).all(1).tolist() == [False, False, True, False, False]
    assert np.isnan(dweights.wo).any((1, 2)).tolist() == [False, True]


def test_a_pipeline_can_map_them_over_its_stages(form):
    weights, x, count_PE = experts(2, 6, 8, "float32"), normal(2, 9, 6), jnp.int32([[4, 5], [7, 0]])

    def gradient(name, x, count_E):
        return jax.grad(lambda w: jnp.sin(grouped.FORMS[name](w, x, count_E)).sum())(weights)

    with device_for(form), jax.default_matmul_precision("highest"):
        found = jax.jit(jax.vmap(functools.partial(gradient, "triton")))(x, count_PE)
        expected = jax.lax.map(lambda own: gradient("reference", *own), (x, count_PE))
    assert_near(found, expected, 1e-5)


@pytest.mark.parametrize("count_E", [[1, 1, 1], [17, 17, 17], [0, 0, 0], [0, 48, 0], [15, 0, 33]])
@pytest.mark.parametrize("spare", [1, 16, 17])
def test_tiles_cover_each_row_once(count_E, spare):
    rows = sum(count_E) + spare
    tiles = np.transpose(triton._tiles(jnp.int32(count_E), rows, 16))
    found = [(row, e) for e, start, end in tiles for row in range(start, min(start + 16, end))]
    assert found == list(enumerate(np.repeat(range(4), [*count_E, spare])))
