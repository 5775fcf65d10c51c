"""Options of the GPU compiler."""

import functools
import logging
import os
import re
from typing import Any

import jax

log = logging.getLogger(__name__)

Options = dict[str, Any]  # JAX's own type lacks the numbers that XLA takes

_ALWAYS: Options = {
    # Products go to cuBLAS. Tuning Triton's took 90 s of compiling on an H100.
    "xla_gpu_enable_triton_gemm": False,
}
_ON_A_MESH: Options = {
    # Overlaps collectives with computation.
    "xla_gpu_enable_latency_hiding_scheduler": True,
}
_ORDERED = "xla_gpu_deterministic_ops"
_DETERMINISTIC: Options = {
    # No atomic additions, in scatters or in cuDNN, and no kernels that are chosen by timing.
    _ORDERED: True,
    "xla_gpu_autotune_level": 0,
    # Otherwise such a scatter becomes a loop over its rows.
    "xla_gpu_enable_scatter_determinism_expander": True,
}


def gpu_options(deterministic: bool = False) -> Options:
    """Compiler options for the current mesh, except those that the user's `XLA_FLAGS` sets."""
    has_mesh = jax.sharding.get_abstract_mesh().size > 1
    wanted = _ALWAYS | (_ON_A_MESH if has_mesh else {}) | (_DETERMINISTIC if deterministic else {})
    theirs = _set_by_user()
    ours = {name: x for name, x in wanted.items() if name not in theirs and _is_known(name, x)}
    if deterministic and _ORDERED not in ours:
        log.warning(
            "train.deterministic may not hold, as XLA_FLAGS sets or XLA lacks %s.", _ORDERED
        )
    return ours


def _set_by_user() -> set[str]:
    flags = os.environ.get("XLA_FLAGS", "")
    if os.path.isfile(flags):  # XLA also takes the name of a file of flags
        with open(flags) as file:
            flags = file.read()
    return set(re.findall(r"--(\w+)", flags))


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """Whether this XLA accepts an option. Releases add and drop them."""
    try:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
