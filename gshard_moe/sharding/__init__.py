"""Meshes, and the annotations that tell the compiler how tensors lie on them."""

from gshard_moe.sharding.annotations import mesh_split, replicate, shard, split
from gshard_moe.sharding.layout import constrain, manual, use_layout
from gshard_moe.sharding.mesh import make_mesh

__all__ = [
    "constrain",
    "make_mesh",
    "manual",
    "mesh_split",
    "replicate",
    "shard",
    "split",
    "use_layout",
]
