import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe.kernels import linear
from gshard_moe.kernels.fused import reference_rows
from gshard_moe.kernels.native import library
from gshard_moe.kernels.native.packed import for_rows, pack, packed_product
from gshard_moe.kernels.quantization import quantize

pytestmark = pytest.mark.skipif(not library.available(), reason="no C++ compiler")

# Of the results' standard deviation.
TOLERANCES = {"float32": 1e-5, "bfloat16": 0.02, "int8": 0.1}


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (13, 70), (128, 64), (301, 1003)])
@pytest.mark.parametrize("relu", [False, True])
def test_experts_of_any_size(precision, inputs, outputs, relu):
    x_RI, w_EIO, count_E = normal(40, inputs), normal(4, inputs, outputs), np.array([1, 0, 29, 6])
    found_RO = jax.jit(lambda x, w: packed_product(x, pack(w, precision), count_E, relu))(
        x_RI, w_EIO
    )
    expected_RO = reference_rows(x_RI, w_EIO, count_E, relu=relu)
    np.testing.assert_allclose(found_RO, expected_RO, atol=TOLERANCES[precision] * inputs**0.5)
    assert not found_RO[36:].any()


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_row_is_the_same_to_the_bit_whichever_others_are_live(precision):
    x_RI, w = normal(50, 100), pack(normal(100, 90), precision)
    whole_RO = linear(x_RI, w)
    for share in 0, 0.1, 0.7:
        live_R = np.random.default_rng(0).random(50) < share
        found_RO = linear(np.where(live_R[:, None], x_RI, np.nan), for_rows(w, live_R))
        np.testing.assert_array_equal(found_RO, np.where(live_R[:, None], whole_RO, 0))


def test_the_largest_integers_do_not_overflow():
    w_IO = np.tile(np.float32([3, -3, 0]), (4096, 1))
    x_RI = np.tile(np.float32([[2], [-2], [0]]), (1, 4096))
    np.testing.assert_allclose(linear(x_RI, pack(w_IO, "int8")), x_RI @ w_IO, rtol=1e-5)


def test_a_few_huge_activations_cost_the_others_no_precision():
    x_RI, w_IO = normal(20, 301), quantize(jnp.asarray(normal(301, 70)), -2).restored()
    x_RI[:, [9, 138, 300]] = 1000, -300, 50
    found_RO = linear(x_RI, pack(w_IO, "int8", outliers=True))
    np.testing.assert_allclose(found_RO, x_RI @ w_IO, atol=0.1 * 301**0.5)


def test_restored_weights_quantize_to_the_same_again():
    first = quantize(jnp.asarray(normal(3, 200, 70)), -2)
    jax.tree.map(np.testing.assert_array_equal, quantize(first.restored(), -2), first)


@pytest.mark.parametrize(("inputs", "outputs"), [(70, 300), (512, 130)])
def test_skipping_zeros_changes_no_bit(inputs, outputs):
    w = pack(normal(2, inputs, outputs), "float32")
    x_RI = np.where(normal(9, inputs) > 1.2, normal(9, inputs), 0)
    alone_RO = packed_product(x_RI, w, np.array([4, 5]), True)
    among_dense_RI = np.concatenate([normal(200, inputs), x_RI])
    among_dense_RO = packed_product(among_dense_RI, w, np.array([204, 5]), True)
    np.testing.assert_array_equal(alone_RO, among_dense_RO[200:])
    assert alone_RO.any()
