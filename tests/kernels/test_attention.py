import functools

import numpy as np
import pytest
from jax.experimental.pallas import tpu

from gshard_moe.kernels import attention
from gshard_moe.kernels.masks import SHARED, Segments
from tests.parity import DTYPES, assert_parity, device_for, normal, with_gradients


def segments(length):
    """Two rows: two sentences and padding, and one long sentence."""
    first = np.repeat([1, 2, 0], [length // 3, length // 2, length - length // 3 - length // 2])
    return np.stack([first, np.ones(length)]).astype(np.int32)


def compare(form, mask, size, dtype, heads=2):
    (B, L), T = mask.query_BL.shape, mask.key_BT.shape[1]
    shapes = (B, heads, L, size), (B, heads, size, T), (B, heads, T, size)
    inputs = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    forms = (functools.partial(attention.FORMS[name], mask=mask) for name in (form, "reference"))
    assert_parity(form, *forms, *inputs, dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("length", "size"), [(7, 6), (32, 16), (150, 72)])
def test_native_attention(length, size, causal, dtype):
    compare("native", Segments(segments(length), segments(length), causal), size, dtype)


@pytest.mark.parametrize("causal", [False, True])
def test_native_attention_where_blocks_skip_other_sentences(causal):
    rng = np.random.default_rng(0)
    query_BL, key_BT = (np.sort(rng.integers(1, 12, (3, n), np.int32)) for n in (150, 110))
    compare("native", Segments(query_BL, query_BL if causal else key_BT, causal), 16, "float32")


@pytest.mark.parametrize("shared", [1, 37])
def test_native_attention_with_a_shared_start(shared):
    segment_BL = np.sort(np.random.default_rng(0).integers(1, 6, (3, 150), np.int32))
    segment_BL[:2, :shared], segment_BL[1, -20:] = SHARED, 0
    compare("native", Segments(segment_BL, segment_BL, causal=True), 16, "float32")


def test_native_attention_to_another_length_where_padding_sees_nothing():
    compare("native", Segments(segments(70), np.maximum(segments(21), 1)), 8, "float32")


@pytest.mark.parametrize("causal", [False, True])
def test_cudnn_attention(causal):
    compare("cudnn", Segments(segments(128), segments(128), causal), 64, "bfloat16")


def test_cudnn_attention_stays_finite_where_padding_sees_nothing():
    mask = Segments(segments(128), np.maximum(segments(128), 1))
    shapes = (2, 2, 128, 64), (2, 2, 64, 128), (2, 2, 128, 64)
    inputs = [normal(*shape, dtype="bfloat16", seed=seed) for seed, shape in enumerate(shapes)]
    with device_for("cudnn"):
        y, grads = with_gradients(functools.partial(attention.FORMS["cudnn"], mask=mask), *inputs)
    assert all(np.isfinite(np.float32(x)).all() for x in (y, *grads))


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_in_the_interpreter(causal):
    row = segments(128)[:1]
    with tpu.force_tpu_interpret_mode():
        compare("flash", Segments(row, row, causal), 64, "float32", heads=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bias_rows", [(), (2,)])
@pytest.mark.parametrize("drops", [False, True])
def test_native_attention_with_a_bias_dropout_and_fewer_keys(drops, bias_rows, dtype):
    mask = Segments(segments(37), np.maximum(segments(21), 1))
    factor = 2.0 * (normal(2, 4, 37, 21) > 0)
    noise = (lambda share: share * factor) if drops else None

    def plain(q, k, v, bias):
        return attention.reference(q, k.repeat(2, 1), v.repeat(2, 1), mask, bias, noise)

    def native(q, k, v, bias):
        return attention.FORMS["native"](q, k, v, mask, bias, noise)

    shapes = (2, 4, 37, 8), (2, 2, 8, 21), (2, 2, 21, 8)
    inputs = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    assert_parity("native", native, plain, *inputs, normal(*bias_rows, 4, 37, 21), dtype=dtype)


@pytest.mark.parametrize("offset", [-200, 200])
def test_native_attention_where_scores_are_too_large_to_exponentiate(offset):
    mask, bias = Segments(segments(40), segments(40), causal=True), np.zeros((1, 40, 40))
    bias[:, ::3] = offset
    forms = (
        functools.partial(attention.FORMS[name], mask=mask, bias_NLT=np.float32(bias))
        for name in ("native", "reference")
    )
    # Whole scores, to which the offset adds no rounding.
    q, k = (2 * np.sign(normal(*shape)) for shape in [(2, 1, 40, 4), (2, 1, 4, 40)])
    assert_parity("native", *forms, q, k, normal(2, 1, 40, 4))
