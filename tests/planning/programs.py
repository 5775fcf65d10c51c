"""Reading the text of a program that was compiled for a GPU.

XLA's own cost analysis would not do: it sees no FLOPs in a Pallas kernel, and runs each loop once.
"""

import math
import re

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_SHAPE = re.compile(r"%([\w.-]+) = \(*\w+\[([\d,]*)\]")  # of a tuple, its first
_LOOP = re.compile(r" while\(.*body=%([\w.-]+)")


def without_open_loops(hlo):
    """Empties the loops whose length is known only at run time."""
    lines = (line for line in hlo.splitlines() if "known_trip_count" not in line)
    bodies = {name for line in lines for name in _LOOP.findall(line)}
    # An asynchronous collective may be a computation of its own.
    for _, name, body in reversed(_COMPUTATION.findall(hlo)):
        if name in bodies:
            bodies.update(re.findall(r"calls=%([\w.-]+)", body))
    return _COMPUTATION.sub(lambda m: m[0].replace(m[3], "") if m[2] in bodies else m[0], hlo)


def product_flops(hlo):
    """Of the matrix products on one device. A grouped kernel counts every row, padding included."""
    shapes = {name: _numbers(sizes) for name, sizes in _SHAPE.findall(hlo)}
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body.splitlines() for _, name, body in found}

    def of_line(line):
        if inner := re.search(r"\b(?:calls|body)=%([\w.-]+)", line):
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            return sum(map(of_line, bodies[inner[1]])) * (int(trips[1]) if trips else 1)
        if not (call := re.search(r"%([\w.-]+) = .*? (?:dot|custom-call)\((.*?)\)", line)):
            return 0
        result = shapes[call[1]]
        operands = [shapes[name] for name in re.findall(r"%([\w.-]+)", call[2])]
        if "mosaic_gpu" in line:  # [R,I] by [E,I,O] to [R,O], or [R,I] by [R,O] to [E,I,O]
            rows, inputs = next(shape for shape in operands if len(shape) == 2)
            return 2 * rows * inputs * result[-1]
        summed = re.search(r"lhs_contracting_dim\w+\W+([\d\",]*)", line)
        assert summed, f"The FLOPs of this call are not known: {line[:300]}"
        return 2 * math.prod(result) * math.prod(operands[0][i] for i in _numbers(summed[1]))

    return next(sum(map(of_line, bodies[name])) for entry, name, _ in found if entry)


def _numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]
