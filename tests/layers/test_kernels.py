"""The code that only a TPU runs, here on a CPU."""

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu

from gshard_moe.layers import fused_attention, grouped
from gshard_moe.layers.attention import attend
from gshard_moe.layers.masks import Segments
from tests.small import assert_trees_close

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32) / 4


def with_gradients(function, *inputs):
    def run(*inputs):
        y, pullback = jax.vjp(function, *inputs)
        return y, pullback(jax.numpy.cos(y))

    return jax.jit(run)(*inputs)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_equals_plain_attention(causal):
    segment_BL = np.repeat([1, 2, 0], [50, 60, 18])[None]
    mask = Segments(segment_BL, segment_BL, causal)
    inputs = normal(1, 1, 128, 64), normal(1, 1, 64, 128), normal(1, 1, 128, 64)
    with tpu.force_tpu_interpret_mode():
        found = with_gradients(lambda *qkv: fused_attention.on_tpu(*qkv, mask), *inputs)
    assert_trees_close(found, with_gradients(lambda *qkv: attend(*qkv, mask), *inputs))


def test_the_grouped_product_equals_blocks(monkeypatch):
    inputs, count_E = (
        ((normal(4, 6, 8), normal(4, 8, 6)), normal(90, 6)),
        jax.numpy.int32([70, 0, 1, 9]),
    )
    expected = with_gradients(lambda *args: grouped.grouped_experts(*args, count_E), *inputs)
    monkeypatch.setattr(grouped, "target_platform", lambda: "tpu")
    assert_trees_close(
        with_gradients(lambda *args: grouped.grouped_experts(*args, count_E), *inputs), expected
    )
    assert not expected[0][80:].any()
