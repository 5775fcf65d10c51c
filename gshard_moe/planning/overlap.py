"""Reading from a scheduled program whether the devices work while tokens travel."""

import functools
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%([\w.-]+) = .*? ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_CALLED = re.compile(r"\b(?:calls|body|to_apply)=%([\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")
# cuBLAS, cuDNN's attention, and Pallas, whose kernels here all multiply.
_KERNEL = re.compile(r'custom_call_target="[^"]*(?:cublas|cudnn\$fmha|triton|mosaic|tpu_custom)')


class _Instruction(NamedTuple):
    name: str
    opcode: str
    rest: str  # operands, then attributes


def overlapped_all_to_alls(hlo: str) -> int:
    """How many in `compiled.as_text()` have a matrix product between their start and their done.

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
