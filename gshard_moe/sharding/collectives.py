"""What the compiler made of the annotations: the collectives in a compiled program."""

import collections
import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(
    r" = (?P<result>.*?) "
    r"(?P<kind>all-to-all|all-gather|all-reduce|reduce-scatter|collective-permute)(?:-start)?\("
)
_SHAPE = re.compile(r"\b(?:pred|[a-z]+\d+\w*)\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    # Of its results, on one device. An asynchronous one lists its operands too.
    shapes: tuple[tuple[int, ...], ...]

    @property
    def largest(self) -> int:
        """The number of elements in its largest result."""
        return max(math.prod(shape) for shape in self.shapes)


def find_collectives(hlo: str) -> list[Collective]:
    """The collectives in `compiled.as_text()`, asynchronous too. One in a loop is listed once."""
    return [
        Collective(
            match["kind"],
            tuple(
                tuple(int(size) for size in dims.split(",") if size)
                for dims in _SHAPE.findall(match["result"])
            ),
        )
        for match in _INSTRUCTION.finditer(hlo)
    ]


def count_collectives(hlo: str) -> dict[str, int]:
    return dict(collections.Counter(collective.kind for collective in find_collectives(hlo)))
