import jax
import numpy as np
import pytest

from gshard_moe.kernels import loss
from tests.parity import DTYPES, assert_parity, device_for, normal, weight

FORMS = ["chunked", "native"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rows", "vocab"), [(2, 50), (32, 3001)])
def test_forms_equal_the_reference(rows, vocab, form, dtype):
    rng = np.random.default_rng(0)
    x, table = normal(rows, 48, 8, dtype=dtype), 4 * weight(8, vocab + 7, dtype=dtype).T
    target, real = rng.integers(vocab, size=(rows, 48)), rng.random((rows, 48)) < 0.8

    def of(name):
        return lambda x, table: loss.FORMS[name](x, table.astype(x.dtype), target, real, vocab, 0.1)

    value, _ = assert_parity(form, of(form), of("reference"), x, table, dtype=dtype)
    with device_for(form), jax.default_matmul_precision("highest" if dtype == "float32" else None):
        without_gradients = jax.jit(of(form))(x, table)
    assert float(without_gradients) == pytest.approx(float(value), rel=1e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_such_a_loss(form, bad):
    x, target = normal(1, 4, 8), np.zeros((1, 4), np.int32)
    x[0, 1, 2] = bad
    with device_for(form):
        assert not np.isfinite(loss.FORMS[form](x, normal(40, 8), target, target == 0, 40, 0))


@pytest.mark.parametrize("form", FORMS)
def test_never_holds_all_logits(form):
    x, table = np.zeros((64, 1024, 8), np.float32), np.zeros((32_000, 8), np.float32)
    target = np.zeros((64, 1024), np.int32)
    grad = jax.grad(lambda x, table: loss.FORMS[form](x, table, target, target == 0, 32_000, 0))
    with device_for(form):
        used = jax.jit(grad).lower(x, table).compile().memory_analysis().temp_size_in_bytes
    assert used < target.size * 32_000 * 4 / 8


@pytest.mark.parametrize("size", [10, 300])
def test_the_native_loss_of_targets_that_are_very_unlikely(size):
    x, table = size * normal(2, 9, 8), normal(700, 8)
    target = np.random.default_rng(0).integers(700, size=(2, 9))

    def of(name):
        return lambda x, table: loss.FORMS[name](x, table, target, target >= 0, 700, 0.1)

    assert_parity("native", of("native"), of("reference"), x, table)
