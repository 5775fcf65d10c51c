"""Whole models, put together from layers."""

from gshard_moe.models.seq2seq import Seq2Seq, VocabSizes

__all__ = ["Seq2Seq", "VocabSizes"]
