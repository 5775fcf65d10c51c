import numpy as np
import pytest

from gshard_moe.kernels import rotary
from tests.parity import DTYPES, assert_parity, normal


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "places"), [((2, 3, 1, 6), 1), ((3, 201, 5, 72), 201)])
def test_the_native_rotation(shape, places, dtype):
    angle_BLH = 9 * normal(shape[0], places, shape[3] // 2)

    def of(name):
        return lambda x: rotary.FORMS[name](x, np.cos(angle_BLH), np.sin(angle_BLH))

    assert_parity("native", of("native"), of("reference"), normal(*shape, dtype=dtype), dtype=dtype)
