"""Weights and caches at a precision, in the form that the kernels of decoding want."""

from typing import Any

import jax

from gshard_moe.kernels import choice
from gshard_moe.kernels.native.packed import Packed, for_rows, pack
from gshard_moe.kernels.quantization import quantize

__all__ = ["for_rows"]


def skips_padding() -> bool:
    """Whether idle slots, short sentences and unused cache cost neither time nor memory."""
    return _is_native()


def is_slow_to_prepare() -> bool:
    return _is_native()


def activation_dtype(precision: str) -> str:
    return "float32" if precision == "float32" or _is_native() else choice.fastest_dtype()


def cache_dtype(precision: str) -> str:
    return "bfloat16" if precision != "float32" and _is_native() else activation_dtype(precision)


def prepared_weight(w: jax.Array, summed_axis: int, precision: str, outliers: bool) -> Any:
    """Only the native kernels multiply integers. Elsewhere a weight is rounded to them."""
    if precision == "int8":
        w = quantize(w, summed_axis).restored()
    elif precision == "bfloat16":  # not a cast there and back, which the compiler may drop
        w = jax.lax.reduce_precision(w, 8, mantissa_bits=7)
    if _is_native() and summed_axis == -2:
        return pack(w, choice.packed_dtype(precision), outliers)
    return w.astype(activation_dtype(precision))


def prepared_output(table_VM: jax.Array, size: int, precision: str, outliers: bool) -> Any:
    """The first `size` rows as a weight for `linear`, or None if the table serves as it is."""
    return (
        pack(table_VM[:size].T, choice.packed_dtype(precision), outliers) if _is_native() else None
    )


def is_prepared(w: Any) -> bool:
    return isinstance(w, Packed)


def _is_native() -> bool:
    return choice.decoding() == "native"
