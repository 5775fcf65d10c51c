"""The Transformer's parts, written for one device and annotated with logical axes.

Letters in names: B rows, L positions in a row, T positions attended to, M model width, H hidden
width, N heads, D head size, V vocabulary; and those of `gshard_moe.routing`.
"""

from gshard_moe.layers.moe import MoE

__all__ = ["MoE"]
