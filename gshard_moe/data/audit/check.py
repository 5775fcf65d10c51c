"""Auditing a config's text without training on it."""

from typing import Any

from gshard_moe.config import Config
from gshard_moe.config.run import require_config
from gshard_moe.data.audit.summary import audit
from gshard_moe.data.batching.token_cache import cached_rows
from gshard_moe.data.corpus.finding import held_out_corpus, training_corpus
from gshard_moe.data.tokenizers.vocabulary import Vocabulary, build_vocabulary


def check(config: Config, vocabulary: Vocabulary | None = None) -> dict[str, Any]:
    """Sizes, leaks, misalignment and other findings about the corpus, as `check --json` prints.

    Tokens are those of `vocabulary`, or else of the one that `config` would train.
    """
    require_config(config)
    data = config.data
    corpus = training_corpus(data)
    held_out = {split: held_out_corpus(data, split, corpus.sizes) for split in ("dev", "test")}
    vocabulary = vocabulary or build_vocabulary(data, corpus)
    rows = cached_rows(corpus, vocabulary, data.row_length)
    return audit(data, config.train.steps, corpus, rows, held_out)
