import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gshard_moe.runs.checksums import checksum, checksums

pytestmark = pytest.mark.eight_devices

NARROW = [jnp.int8, jnp.bfloat16]


def noise(shape, dtype):
    return np.random.default_rng(0).uniform(-127, 127, shape).astype(dtype)


def test_stored_checksums_keep_their_values():
    assert checksum(np.array([1, -2], np.float32)) == 0x3F800000 + 0xC0000000
    assert checksum(np.array([0, 1], np.int8)) == 0x514E28B7  # MurmurHash3's finaliser of 1
    assert checksum(np.array(1, np.uint16).view(jnp.bfloat16)) == 0x514E28B7


@pytest.mark.parametrize("dtype", [*NARROW, jnp.float32])
@pytest.mark.parametrize("shape", [(2, 4), (6, 12), (2, 300_004)])
def test_every_mesh_gives_the_same(dtype, shape):
    values = noise(shape, dtype)
    mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b"))
    for spec in (), ("a",), (None, "b"), ("a", "b"):
        array = jax.device_put(values, NamedSharding(mesh, PartitionSpec(*spec)))
        assert checksums({"w": array})[0] == {"w": checksum(values)}


@pytest.mark.parametrize("dtype", NARROW)
def test_each_flipped_bit_shows(dtype):
    values = noise(7, dtype)
    for place, bit in np.ndindex(values.nbytes, 8):
        damaged = values.copy()
        damaged.view(np.uint8)[place] ^= 1 << bit
        assert checksum(damaged) != checksum(values)


def test_errors_that_cancel_in_a_sum_of_bytes_show():
    assert checksum(np.array([4, 9], np.int8)) != checksum(np.array([5, 8], np.int8))
