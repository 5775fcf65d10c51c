import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe.kernels import feed_forward, formula, fused, grouped, products
from gshard_moe.kernels.choice import HOPPER_TILE
from gshard_moe.kernels.native import products as native
from tests.parity import DTYPES, assert_near, assert_parity, device_for, normal, weight

KINDS = ["relu", "swiglu", "gelu with a bias"]


def experts(count, width, hidden, dtype, kind="relu"):
    wi, wv = (weight(count, width, hidden, dtype=dtype, seed=seed) for seed in (0, 1))
    return formula.Weights(
        wi,
        weight(count, hidden, width, dtype=dtype),
        wv if kind == "swiglu" else None,
        wv[:, 0] if "bias" in kind else None,
        kind.split()[0],
    )


def cast(function):
    """As a layer does for the forms that need it."""
    return lambda weights, x: function(jax.tree.map(lambda w: w.astype(x.dtype), weights), x)


# Ends of tiles, vectors and words; operands that are packed or not; several blocks each way.
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "sizes", [(3, 1, 1), (7, 3, 5), (100, 64, 48), (53, 301, 273), (1101, 1100, 530)], ids=str
)
def test_the_native_product(sizes, dtype):
    rows, inputs, outputs = sizes
    w, x = weight(inputs, outputs, dtype=dtype), normal(rows, inputs, dtype=dtype)
    form = functools.partial(native.as_one_expert, fused.product)
    y, _ = assert_parity("native", form, lambda w, x: x @ w, w, x, dtype=dtype)
    assert y.dtype == dtype


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widths", [(24, 4), (4, 24)])
def test_products_in_the_form_that_xla_likes_on_a_cpu(widths, dtype):
    w, x = weight(3, *widths, dtype=dtype), normal(3, 2, 10, widths[0], dtype=dtype)
    form = cast(lambda w, x: products.cpu_expert_linear(x, w))
    assert_parity("xla_cpu", form, lambda w, x: products.reference(x, w), w, x, dtype=dtype)
    form = cast(lambda w, x: products.cpu_linear(x, w))
    assert_parity("xla_cpu", form, lambda w, x: x @ w, w[0], x, dtype=dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_the_picked_form_of_experts_with_slots(kind):
    weights, x = experts(3, 10, 21, "float32", kind), normal(3, 2, 7, 10)
    plain = functools.partial(
        formula.feed_forward, products.reference, spread=lambda b: b[:, None, None]
    )
    assert_parity("picked", feed_forward.slotted_experts, plain, weights, x)


def test_the_grouped_reference_serves_each_row_by_its_expert():
    weights, x = experts(3, 6, 8, "float32"), normal(12, 6)
    wi, wo = weights.wi, weights.wo
    y = [np.maximum(x[i] @ wi[e], 0) @ wo[e] for i, e in enumerate([0] * 7 + [2] * 3)]
    with jax.default_matmul_precision("highest"):
        found = grouped.reference(weights, x, jnp.int32([7, 0, 3]))
    assert_near(found, np.pad(y, [(0, 2), (0, 0)]), 1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("form", "dtype"),
    [("blocks", "float32"), ("native", "float32"), ("native", "bfloat16"), ("hopper", "bfloat16")],
)
def test_grouped_products(form, dtype, kind):
    count_E = np.int32([3, 0, 1, 2]) * HOPPER_TILE if form == "hopper" else np.int32([270, 0, 1, 9])
    weights, x = experts(4, 200, 384, dtype, kind), normal(count_E.sum() + 128, 200, dtype=dtype)
    function, plain = (
        functools.partial(grouped.FORMS[name], count_E=jnp.asarray(count_E))
        for name in (form, "reference")
    )
    y, (dweights, dx) = assert_parity(form, cast(function), plain, weights, x, dtype=dtype)
    assert not y[-128:].any() and not dx[-128:].any()
    assert not any(dw[1].any() for dw in jax.tree.leaves(dweights))


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="an older interpreter lacks wgmma")
def test_the_hopper_kernels_in_the_interpreter():
    from jax._src.pallas.mosaic_gpu.interpret.params import force_gpu_interpret_mode

    count_E = jnp.int32([1, 0, 2]) * HOPPER_TILE
    weights, x = experts(3, 100, 256, "bfloat16"), normal(512, 100, dtype="bfloat16")
    function, plain = (
        functools.partial(grouped.FORMS[name], count_E=count_E) for name in ("hopper", "reference")
    )
    with force_gpu_interpret_mode():
        assert_parity("interpreted", cast(function), plain, weights, x, dtype="bfloat16")


def test_native_products_have_second_derivatives_and_can_be_mapped():
    weights, x, count_E = experts(2, 6, 8, "float32"), normal(3, 9, 6), np.int32([4, 5])

    def results(form):
        def loss(weights, x):
            return jnp.sin(grouped.FORMS[form](weights, x, count_E)).sum()

        second = jax.grad(lambda weights: jnp.square(jax.grad(loss, 1)(weights, x[0])).sum())
        mapped = jax.vmap(lambda x: jax.grad(loss)(weights, x))
        if form == "reference":  # `ragged_dot` cannot be mapped
            mapped = functools.partial(jax.lax.map, lambda x: jax.grad(loss)(weights, x))
        return jax.jit(second)(weights), jax.jit(mapped)(x)

    with device_for("native"):
        assert_near(results("native"), results("reference"), 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_passes_the_native_relu(dtype):
    x = normal(4, 6, dtype=dtype)
    x[2, 3] = np.nan
    with device_for("native"):
        y = grouped.FORMS["native"](experts(1, 6, 8, dtype), x, np.int32([4]))
    assert np.isnan(np.float32(y)).all(1).tolist() == [False, False, True, False]
