"""Comparing a kernel's form with its reference, on the device that the form is for."""

import contextlib
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe.kernels import choice
from gshard_moe.kernels.native import library

DTYPES = ["float32", "bfloat16"]
# Of the difference's norm over the reference's. bfloat16 keeps 8 bits of each intermediate.
TOLERANCE = {"float32": 3e-6, "bfloat16": 1.2e-2}


def normal(*shape, dtype="float32", seed=0):
    values = np.random.default_rng([seed, *shape]).normal(size=shape)
    return values.astype(np.float32).astype(jnp.dtype(dtype))


def weight(*shape, dtype="float32", seed=0):
    """In float32, with values that `dtype` holds exactly, so that no ReLU flips by rounding."""
    values = normal(*shape, seed=seed) / shape[-2] ** 0.5
    return values.astype(jnp.dtype(dtype)).astype(np.float32)


@contextlib.contextmanager
def device_for(form):
    """Skips the test if this machine has none. Forms in plain XLA run on the default device."""
    if form == "native":
        if not (os.environ.get("CXX") or shutil.which("c++")):
            pytest.skip("the native kernels need a C++ compiler")
        assert library.available()
    if form == "cudnn" and jax.default_backend() != "gpu":
        pytest.skip("cuDNN needs a GPU")
    if form == "hopper" and choice.grouped(jnp.bfloat16) != "hopper":
        pytest.skip("needs an H100 or H200")
    on_cpu = form in ("native", "xla_cpu", "flash", "interpreted")
    with jax.default_device(jax.devices("cpu" if on_cpu else None)[0]):
        yield


def with_gradients(function, *inputs):
    def run(*inputs):
        y, pullback = jax.vjp(function, *inputs)
        # Quarters, which are exact in every dtype.
        dy = np.random.default_rng(1).integers(-4, 5, y.shape) / 4 if y.ndim else 0.75
        return y, pullback(jnp.asarray(dy, y.dtype))

    return jax.jit(run)(*inputs)


def assert_parity(form, function, reference, *inputs, dtype="float32"):
    """In value and gradients. The reference runs on a CPU, in float32."""
    with device_for(form), jax.default_matmul_precision("highest" if dtype == "float32" else None):
        found = with_gradients(function, *inputs)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = with_gradients(reference, *jax.tree.map(np.float32, inputs))
    assert_near(found, expected, TOLERANCE[dtype])
    return found


def assert_near(found, expected, tolerance):
    def check(path, a, b):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape and np.linalg.norm(b) > 0, path
        assert np.linalg.norm(a - b) / np.linalg.norm(b) < tolerance, path

    jax.tree.map_with_path(check, found, expected)
