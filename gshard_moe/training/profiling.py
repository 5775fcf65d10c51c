"""Tracing a few steps, for TensorBoard's profiler or Perfetto."""

import logging
from collections.abc import Iterator

import jax
from etils import epath

log = logging.getLogger(__name__)

_WARMING_STEPS = _TRACED_STEPS = 5


def profiled(steps: range, folder: epath.Path) -> Iterator[int]:
    """`steps`, of which a few near the start are traced into `folder`."""
    start = min(_WARMING_STEPS, len(steps) - 1)
    end = start + _TRACED_STEPS
    yield from steps[:start]
    log.info("Tracing into %s", folder)
    with jax.profiler.trace(folder):
        yield from steps[start:end]
        jax.block_until_ready(jax.live_arrays())
    yield from steps[end:]
