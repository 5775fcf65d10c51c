import jax
import numpy as np
import pytest

from gshard_moe.kernels import divergence
from tests.parity import DTYPES, assert_parity, device_for, normal, weight

FORMS = ["chunked", "native"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rows", "vocab"), [(2, 50), (32, 3001)])
def test_forms_equal_the_reference(rows, vocab, form, dtype):
    x, table = normal(rows, 48, 8, dtype=dtype), 4 * weight(8, vocab + 7, dtype=dtype).T
    teacher = normal(rows, 48, 13, dtype=dtype), 4 * weight(13, vocab + 7, dtype=dtype).T
    real = np.random.default_rng(0).random((rows, 48)) < 0.8

    def of(name):
        def total(x, table):
            # Behind a barrier, or the compiler would work out the teacher's softmax itself.
            theirs = jax.lax.optimization_barrier([part.astype(x.dtype) for part in teacher])
            return divergence.FORMS[name](x, table.astype(x.dtype), *theirs, real, vocab)

        return total

    value, _ = assert_parity(form, of(form), of("reference"), x, table, dtype=dtype)
    with device_for(form), jax.default_matmul_precision("highest" if dtype == "float32" else None):
        without_gradients = jax.jit(of(form))(x, table)
    assert float(without_gradients) == pytest.approx(float(value), rel=1e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_logits_that_are_not_finite_give_such_a_divergence(form, bad, side):
    x, table, real = normal(2, 1, 4, 8), normal(40, 8), np.ones((1, 4), bool)
    x[side, 0, 1, 2] = bad
    with device_for(form):
        assert not np.isfinite(divergence.FORMS[form](x[0], table, x[1], table, real, 40))


@pytest.mark.parametrize("form", FORMS)
def test_never_holds_all_logits(form):
    x, table = np.zeros((64, 1024, 8), np.float32), np.zeros((32_000, 8), np.float32)
    real = np.ones((64, 1024), bool)
    grad = jax.grad(lambda *operands: divergence.FORMS[form](*operands, real, 32_000))
    with device_for(form):
        program = jax.jit(grad).lower(x, table, x, table).compile()
    assert program.memory_analysis().temp_size_in_bytes < real.size * 32_000 * 4 / 8
