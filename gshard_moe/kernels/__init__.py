"""The operations that take a step's time. Each has a plain `reference`, and faster forms.

`choice` alone picks among them. A form changes speed, and never results beyond rounding.

Letters in names: those of `gshard_moe.layers`; R rows that are sorted by expert, I and O a
product's input and output widths.
"""

from gshard_moe.kernels.products import linear

__all__ = ["linear"]
