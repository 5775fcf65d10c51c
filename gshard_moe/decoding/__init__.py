"""Beam search and sampling, and the translator and the generator built on them."""

from gshard_moe.decoding.generator import Generator
from gshard_moe.decoding.translator import Hypothesis, Translator

__all__ = ["Generator", "Hypothesis", "Translator"]
