"""The public model families: each one's config and weight names in Transformers, both ways."""

from gshard_moe.convert.families.family import Family
from gshard_moe.convert.families.m2m import M2M
from gshard_moe.convert.families.marian import MARIAN
from gshard_moe.convert.families.t5 import T5

FAMILIES: dict[str, Family] = {"t5": T5, "m2m": M2M, "marian": MARIAN}  # by `model.architecture`
