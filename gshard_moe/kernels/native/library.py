"""Building the kernels for this processor on first use, and calling them.

Installing needs no compiler. Without one, `choice` picks XLA's forms.
"""

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from gshard_moe.errors import RunError
from gshard_moe.hardware.cpu import may_use_amx
from gshard_moe.storage.cache import cached

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-w")
_FLAGS_OF_LIBRARY = ("-ftree-vectorize", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden")

# The kernels that `library.cc` does not have in its common part.
_OF_DECODING = {
    *("packed_product", "packed_product_int8", "write_cache", "attend_cache", "nothing"),
    "likeliest",
}
_BY_TYPE = {
    *("experts", "experts_backward", "attention", "attention_backward", "cross_entropy"),
    "divergence",
}


def available() -> bool:
    return os.environ.get("GSHARD_MOE_NATIVE") != "0" and _can_build()


def start_building(dtype: str) -> None:
    """Builds what training needs in the background, unless that is in the cache."""
    if os.environ.get("GSHARD_MOE_NATIVE") != "0":
        _part("common")
        _part(dtype)


def call(
    name: str, results: Any, *inputs: jax.Array, in_place: int = 0, **options: bool | int | float
) -> Any:
    """Runs a kernel of `library.cc`. The first `in_place` inputs become the first results."""
    aliases = {i: i for i in range(in_place)}
    kernel = jax.ffi.ffi_call(
        _target(name, inputs[0].dtype.name),
        results,
        vmap_method="sequential",
        input_output_aliases=aliases,
    )
    return kernel(*inputs, **_typed(options))


def uninitialised(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """An array whose pages are not touched. The side effect keeps two of them from being merged."""
    result = jax.ShapeDtypeStruct(shape, dtype)
    kernel = jax.ffi.ffi_call(_target("nothing", "float32"), result, has_side_effect=True)
    return kernel(np.float32(0))


def sizes() -> tuple[int, int]:
    """The lanes of a vector, and the columns of a packed weight's panel, on this processor."""
    _part("float32")  # which decoding needs too, so they are built side by side
    library = _built("decoding")
    return library.gshard_moe_lanes(), library.gshard_moe_panel()


def like(x: jax.Array, dtype: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, dtype or x.dtype)


def _typed(options: Mapping[str, bool | int | float]) -> dict[str, np.generic]:
    return {k: np.float32(v) if isinstance(v, float) else np.int64(v) for k, v in options.items()}


@functools.cache
def _target(name: str, dtype: str) -> str:
    part = "decoding" if name in _OF_DECODING else "common"
    if name in _BY_TYPE:
        part, name = dtype, f"{name}_{dtype}"
    target = f"gshard_moe_{name}"
    _register(target, part)
    return target


@functools.cache
def _register(target: str, part: str) -> None:
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(_built(part), target)))


@functools.cache
def _can_build() -> bool:
    if not (error := _part("common").exception()):
        return True
    log.warning(
        "The native CPU kernels could not be built, so this runs at about half their speed. "
        "Install a C++ compiler such as g++, or silence this with GSHARD_MOE_NATIVE=0. Cause: %s",
        _cause(error),
    )
    return False


def _built(part: str) -> ctypes.CDLL:
    if error := _part(part).exception():
        raise RunError(
            "Some native CPU kernels could not be built. Set GSHARD_MOE_NATIVE=0 to do without "
            f"them. Cause: {_cause(error)}"
        )
    return _part(part).result()


def _cause(error: BaseException) -> str:
    """What the compiler said. An error that is not the compiler's is raised."""
    if isinstance(error, subprocess.CalledProcessError):
        return error.stderr.strip()[:500] or str(error)
    if isinstance(error, OSError | ValueError):  # such as a quote that $CXX does not close
        return str(error)
    raise error


@functools.cache
def _part(name: str) -> Future[ctypes.CDLL]:
    """Not in a pool of threads, for which a command that fails would have to wait."""
    library: Future[ctypes.CDLL] = Future()

    def load() -> None:
        try:
            library.set_result(ctypes.CDLL(str(_build(name))))
        except Exception as error:
            library.set_exception(error)

    threading.Thread(target=load, daemon=True).start()
    return library


def _build(part: str) -> Path:
    program, *chosen = shlex.split(os.environ.get("CXX") or "c++")
    processor = [] if any(flag.startswith("-march=") for flag in chosen) else ["-march=native"]
    flags = [*chosen, *processor, *_FLAGS, f"-DPART_{part}"]
    flags += ["-DAMX"] if may_use_amx() else []

    def compiler(*arguments: str | Path) -> str:
        command = [program, *flags, *arguments]
        return subprocess.run(
            command,
            input="",
            capture_output=True,
            errors="replace",
            check=True,
            process_group=0,  # where Ctrl-C does not reach it, as the program may go on
        ).stdout

    def build(folder: Path) -> None:
        log.info("Building the native CPU kernels (%s), once", part)
        paths = "-I", jax.ffi.include_dir(), _SOURCES / "library.cc", "-o", folder / "library.so"
        compiler(*_FLAGS_OF_LIBRARY, *paths)

    # The macros name the compiler and the processor's features, as unlike hosts may share a cache.
    macros = sorted(compiler("-dM", "-E", "-x", "c++", os.devnull).splitlines())
    sources = [p.read_text() for p in sorted(_SOURCES.iterdir()) if p.suffix in (".h", ".cc")]
    key = [macros, sources, flags, _FLAGS_OF_LIBRARY, jaxlib.__version__]
    return cached("kernels", key, build) / "library.so"
