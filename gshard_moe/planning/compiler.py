"""Compiling the real training step for accelerators that are not there."""

import functools
import importlib.util
import os
import re
import time
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from gshard_moe.config import Config
from gshard_moe.errors import UserError
from gshard_moe.models import VocabSizes
from gshard_moe.planning.gpu_devices import gpu_devices
from gshard_moe.planning.topology import Topology
from gshard_moe.sharding import make_mesh
from gshard_moe.sharding.collectives import count_collectives, find_collectives
from gshard_moe.training.step import TrainStep

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}

_COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%([\w.-]+) = .*? ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_CALLED = re.compile(r"\b(?:calls|body|to_apply)=%([\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")
# cuBLAS, cuDNN's attention, and Pallas, whose kernels here all multiply.
_KERNEL = re.compile(r'custom_call_target="[^"]*(?:cublas|cudnn\$fmha|triton|mosaic|tpu_custom)')


def compile_for(
    config: Config, vocab: VocabSizes, topology: Topology, mesh: dict[str, int]
) -> dict[str, Any]:
    """Compiles the step for `topology`, and returns its memory use and its collectives."""
    devices = _tpu_devices(topology) if topology.is_tpu else gpu_devices(topology)
    program = TrainStep(config, vocab, make_mesh(mesh, devices=devices))
    start = time.perf_counter()
    try:
        compiled = program.compile()
    except jax.errors.JaxRuntimeError as error:
        if not (excess := re.search(r"(?:Used|temporaries \() ?([\d.]+)([BKMGT])", str(error))):
            raise
        # A program that does not fit is not compiled, so its collectives are unknown.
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
    name = str(topology).replace("v7:", "tpu7x:")  # as libtpu knows it
    try:
        return topologies.get_topology_desc(name, "tpu").devices
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"The TPU compiler has no slice {topology}: {error}") from None


class _Instruction(NamedTuple):
    name: str
    opcode: str
    rest: str  # operands, then attributes


def overlapped_all_to_alls(hlo: str) -> int:
    """How many all-to-alls in the compiled text run at the same time as a matrix product.

    One inside a loop counts once.
    """
    computations = {
        name: [_Instruction(*parts) for parts in _INSTRUCTION.findall(body)]
        for name, body in _COMPUTATION.findall(hlo)
    }

    def inside(instruction: _Instruction) -> list[_Instruction]:
        called = _CALLED.findall(instruction.rest)
        return [inner for name in called for inner in computations[name]]

    @functools.cache
    def multiplies(instruction: _Instruction) -> bool:
        if instruction.opcode in ("dot", "ragged-dot", "convolution"):
            return True
        if instruction.opcode == "while" and "known_trip_count" not in instruction.rest:
            return False  # it may not run, as dropless routing's later rounds seldom do
        return bool(_KERNEL.search(instruction.rest)) or any(map(multiplies, inside(instruction)))

    def all_to_alls_started(instruction: _Instruction) -> int:
        if instruction.opcode == "async-start":
            return sum(inner.opcode == "all-to-all" for inner in inside(instruction))
        return instruction.opcode == "all-to-all-start"

    count = 0
    for schedule in computations.values():
        bare: dict[str, int] = {}  # in flight, with no product yet
        for instruction in schedule:
            if started := all_to_alls_started(instruction):
                bare[instruction.name] = started
            elif instruction.opcode.endswith("-done"):
                bare.pop(_NAME.findall(instruction.rest)[0], None)
            elif bare and multiplies(instruction):
                count += sum(bare.values())
                bare.clear()
    return count
