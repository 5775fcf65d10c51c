"""Which form of each kernel suits the devices for which a program is being traced."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gshard_moe.config import ModelConfig
from gshard_moe.errors import UserError
from gshard_moe.hardware import cpu
from gshard_moe.hardware.gpu_options import Options, gpu_options
from gshard_moe.kernels.native import library
from gshard_moe.sharding.layout import shard_count
from gshard_moe.sharding.mesh import target_platform

HOPPER_TILE = 128
_SMALL_MATRIX = 2**17  # elements
_HOPPER_NAMES = ("H100", "H200", "H800", "H20")
_AMPERE, _HOPPER, _BLACKWELL = 8, 9, 10  # compute capabilities; bfloat16 came with Ampere


def fastest_dtype() -> str:
    """What `model.dtype: auto` stands for."""
    if target_platform() == "cpu":
        return cpu.fastest_dtype()
    return "float32" if _capability() < _AMPERE else "bfloat16"


def with_dtype(model: ModelConfig) -> ModelConfig:
    """`model` with `auto` resolved."""
    return model.updated(dtype=fastest_dtype()) if model.dtype == "auto" else model


def products(dtype: DTypeLike) -> str:
    if _is_native(dtype):
        return "native"
    return "xla_cpu" if target_platform() == "cpu" else "reference"


def grouped(dtype: DTypeLike) -> str:
    if _is_native(dtype):
        return "native"
    if tiles_experts(_device_kind(), dtype):
        return "hopper"
    if _device_kind().startswith("NVIDIA") and _capability() >= _AMPERE:
        return "triton"
    # Only a TPU's `ragged_dot` is a grouped product; others multiply every row by every expert.
    return "reference" if target_platform() == "tpu" else "blocks"


def mixture(dtype: DTypeLike, activation: str, has_bias: bool, matrix_size: int) -> str:
    """One native kernel is a whole feed-forward layer, if that is plain and fits the cache."""
    suits = activation in ("relu", "swiglu") and not has_bias and matrix_size <= _SMALL_MATRIX
    return "native" if suits and _is_native(dtype) else "products"


def tiles_experts(device_kind: str, dtype: DTypeLike) -> bool:
    """Whether the grouped product pads each expert's rows to a multiple of `HOPPER_TILE`."""
    return dtype == jnp.bfloat16 and _is_hopper(device_kind)


def alignment(dtype: DTypeLike) -> int:
    """The grouped product needs a multiple of this many rows for each expert."""
    return HOPPER_TILE if grouped(dtype) == "hopper" else 1


def dispatch(method: str, dtype: DTypeLike) -> str:
    """How tokens reach experts that have a capacity."""
    if method != "auto":
        return method
    if _is_native(dtype):
        return "sorted"  # which spends nothing on empty slots
    return "einsum" if target_platform() == "tpu" else "index"


def attention(dtype: DTypeLike, head_size: int, length: int, fused: bool | None) -> str:
    """The form of attention for packed rows. `fused` is `model.fused_attention`.

    Decoding has its own dtype and lengths, which may be past the limits of a fused kernel.
    """
    platform = target_platform()
    if platform == "cpu":
        return "native" if _is_native(dtype) else "reference"
    if fused is None and platform == "gpu":
        suits = head_size in (32, 64, 128) and length % 64 == 0 and shard_count("length") == 1
        # cuDNN plans its kernels on the GPU itself, which `plan` does not have.
        fused = suits and jax.default_backend() == "gpu"
    if not fused or _fused_limit(dtype, head_size, length):
        return "reference"
    return "flash" if platform == "tpu" else "cudnn"


def loss(dtype: DTypeLike) -> str:
    return "native" if _is_native(dtype) else "chunked"


def loss_chunk(platform: str) -> int:
    """Logits that a device holds at a time. A CPU gains from staying in its cache."""
    return 2**20 if platform == "cpu" else 2**26


def rows(dtype: DTypeLike) -> str:
    """The form of what reads each row once: norms, rotations, the gate and dispatch's gathers."""
    return "native" if _is_native(dtype) else "reference"


def decoding() -> str:
    """The native kernels read packed weights, and spend nothing on idle rows or unused cache."""
    return "native" if _is_native(jnp.float32) else "reference"


def packed_dtype(precision: str) -> str:
    """The type of packed weights. Without instructions for bfloat16, float32 is faster."""
    return "float32" if precision == "bfloat16" and not cpu.multiplies_bfloat16() else precision


def update(rule: str) -> str:
    return "native" if rule != "adafactor" and _is_native(jnp.float32) else "reference"


def own_precision(dtype: DTypeLike) -> contextlib.AbstractContextManager[Any]:
    """A context for TPU kernels, which refuse to multiply bfloat16 at a higher precision."""
    is_rounded = dtype == jnp.bfloat16
    return jax.default_matmul_precision(None) if is_rounded else contextlib.nullcontext()


def exchange_chunks() -> int:
    """The number of parts into which tokens are cut. One travels while another is served."""
    return 2 if target_platform() == "gpu" and not _is_one_device() else 1


def unrolled_layers() -> int:
    """Up to this many periods run without a scan, which copies all that each one saves."""
    return 4 if _is_native(jnp.float32) else 1


def compiler_options(dtype: str, deterministic: bool = False) -> Options:
    """CPUs and TPUs are `deterministic` in any case."""
    platform = target_platform()
    if platform == "gpu":
        return gpu_options(deterministic)
    if _is_native(jnp.dtype(dtype)):
        return {**cpu.library_options(native=True)}
    return {**cpu.library_options(native=False)} if (platform, dtype) == ("cpu", "float32") else {}


def decoding_options(dtype: str) -> Options:
    """Without the native kernels, XLA's defaults attend to a cache faster on a CPU."""
    is_plain_cpu = target_platform() == "cpu" and decoding() != "native"
    return {} if is_plain_cpu else compiler_options(dtype)


def summary(model: ModelConfig, length: int, rule: str) -> dict[str, str]:
    """What training picks, for its log. Refuses a kernel that is asked for and cannot serve."""
    dtype, routing = jnp.dtype(model.dtype), model.routing
    head_size = model.attention.head_size
    if model.fused_attention and (limit := _fused_limit(dtype, head_size, length)):
        raise UserError(
            f"On {_device_kind()}, model.fused_attention needs {limit}; or set it to null."
        )
    picked = {
        "dtype": model.dtype,
        "products": products(dtype),
        "attention": attention(dtype, head_size, length, model.fused_attention),
        "loss": loss(dtype),
        "update": update(rule),
    }
    if model.changes_scores and picked["attention"] != "native":
        picked["attention"] = "reference"
    size = model.width * model.expert_width
    if mixture(dtype, model.activation, model.switches.biases, size) == "native":
        picked["mixture"] = "native"
    if model.num_experts > 1:
        method = dispatch(routing.dispatch, dtype) if routing.capacity_factor else "sorted"
        picked |= {"dispatch": method, "grouped": grouped(dtype)}
    return picked


def _fused_limit(dtype: DTypeLike, head_size: int, length: int) -> str | None:
    """The first limit of this platform's fused attention that is not met."""
    limits = {}
    if target_platform() == "tpu":
        limits = {
            "a data.row_length of n x 128": length % 128 == 0,
            "a head size up to 128, or of n x 128": head_size <= 128 or head_size % 128 == 0,
        }
    if target_platform() == "gpu":
        largest = 256 if _capability() >= _HOPPER else 128
        unit = 2 * shard_count("length")
        limits = {
            "compute capability 8.0": _capability() >= _AMPERE,
            "model.dtype: bfloat16": dtype == jnp.bfloat16,
            f"a head size of n x 8, up to {largest}": head_size % 8 == 0 and head_size <= largest,
            f"a data.row_length of n x {unit}": length % unit == 0,
        }
    return next((limit for limit, is_met in limits.items() if not is_met), None)


def _is_native(dtype: DTypeLike) -> bool:
    """XLA cannot split a native call over a mesh."""
    suits = target_platform() == "cpu" and dtype in (jnp.float32, jnp.bfloat16)
    return suits and _is_one_device() and library.available()


def _is_hopper(device_kind: str) -> bool:
    return any(name in device_kind for name in _HOPPER_NAMES)


def _capability() -> int:
    """A GPU's major compute capability. One that `plan` describes is known only by its name."""
    device, kind = jax.devices()[0], _device_kind()
    if device.platform == "gpu" and device.device_kind == kind:
        major = device.compute_capability.partition(".")[0]
        return int(major) if major.isdecimal() else _AMPERE  # AMD's are names, such as gfx942
    if "B200" in kind:
        return _BLACKWELL
    return _HOPPER if _is_hopper(kind) else _AMPERE


def _is_one_device() -> bool:
    return jax.sharding.get_abstract_mesh().size <= 1


def _device_kind() -> str:
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device or jax.devices()[0]).device_kind
