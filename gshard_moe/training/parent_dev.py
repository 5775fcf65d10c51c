"""The dev set of the run that this one was fine-tuned from, which shows what it forgets."""

import logging
from collections.abc import Iterator
from typing import Any

from gshard_moe.config import Config, DataConfig
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.finding import held_out_corpus
from gshard_moe.data.files.download import cached_only
from gshard_moe.errors import UserError
from gshard_moe.runs.folder import RunFolder

log = logging.getLogger(__name__)


def parent_dev(run: RunFolder) -> list[Bitext]:
    """Of the nearest ancestor that has one. Empty unless its text is at hand."""
    data = next((data for data in _ancestors(run) if data.dev), None)
    if data is None:
        return []
    try:
        with cached_only():  # this user may never have named the URL
            return held_out_corpus(data, "dev", run.directions())
    except UserError as error:
        log.info("The parent's dev set is not at hand, and will not be scored: %s", error)
        return []


def _ancestors(run: RunFolder) -> Iterator[DataConfig]:
    history: Any = run.history()
    while history := history and (history[0].get("origin") or {}).get("history"):
        yield Config.checked(history[-1]["config"]).data
