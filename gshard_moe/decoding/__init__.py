"""Beam search, and the translator built on it."""

from gshard_moe.decoding.translator import Hypothesis, Translator

__all__ = ["Hypothesis", "Translator"]
