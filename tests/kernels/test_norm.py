import functools

import pytest
from flax import nnx

from gshard_moe.kernels import norm
from tests.parity import DTYPES, assert_near, assert_parity, normal


def test_the_reference_is_flaxs():
    x, layer = normal(3, 5, 12) / 500, nnx.RMSNorm(12, rngs=nnx.Rngs(0))
    layer.scale[...] = normal(12)
    assert_near(norm.reference(x, normal(12), layer.epsilon), layer(x), 1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 5), (3, 201, 72)])
def test_the_native_norm(shape, dtype):
    forms = (functools.partial(norm.FORMS[name], epsilon=0.1) for name in ("native", "reference"))
    assert_parity("native", *forms, normal(*shape, dtype=dtype), normal(shape[-1]), dtype=dtype)
