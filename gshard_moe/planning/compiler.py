"""Compiling the real training step for accelerators that are not there."""

import importlib.util
import os
import re
import time
from typing import Any

import jax
from jax.experimental import topologies

from gshard_moe.config import Config
from gshard_moe.errors import UserError
from gshard_moe.models import VocabSizes
from gshard_moe.planning.gpu_devices import gpu_devices
from gshard_moe.planning.overlap import overlapped_all_to_alls
from gshard_moe.planning.topology import Topology
from gshard_moe.sharding import make_mesh
from gshard_moe.sharding.collectives import count_collectives, find_collectives
from gshard_moe.training.step import TrainStep

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def compile_for(
    config: Config, vocab: VocabSizes, topology: Topology, mesh: dict[str, int]
) -> dict[str, Any]:
    """The compiler's figures."""
    devices = _tpu_devices(topology) if topology.is_tpu else gpu_devices(topology)
    program = TrainStep(config, vocab, make_mesh(mesh, devices=devices))
    start = time.perf_counter()
    try:
        compiled = program.compile()
    except jax.errors.JaxRuntimeError as error:
        if not (excess := re.search(r"(?:Used|temporaries \() ?([\d.]+)([BKMGT])", str(error))):
            raise
        # The compiler gives no program that it cannot fit, and so no collectives.
        needed = round(float(excess[1]) * _UNITS[excess[2]])
        return {"bytes_per_device": needed, "fits": False, "collectives": {}}
    seconds, text = time.perf_counter() - start, compiled.as_text() or ""
    used: Any = compiled.memory_analysis()
    held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    needed = held + used.temp_size_in_bytes + used.generated_code_size_in_bytes
    gathers = [c.largest for c in find_collectives(text) if c.kind == "all-gather"]
    return {
        "bytes_per_device": needed,
        "fits": needed <= topology.device_memory,
        "collectives": count_collectives(text),
        "overlapped_all_to_alls": overlapped_all_to_alls(text),
        "largest_all_gather": max(gathers, default=0),
        "compile_seconds": seconds,
    }


def _tpu_devices(topology: Topology) -> list[jax.Device]:
    if not importlib.util.find_spec("libtpu"):
        raise UserError("--compile needs the TPU compiler. Install it: pip install '.[tpu]'")
    # Without these, libtpu asks the cloud's metadata server, and locks out a second process.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_WORKER_ID="0",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    try:
        return topologies.get_topology_desc(str(topology), "tpu").devices
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"The TPU compiler has no slice {topology}: {error}") from None
