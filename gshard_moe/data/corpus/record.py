"""Saying which text was used, so that it can be told from any other later."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from gshard_moe.config import Source
from gshard_moe.data.corpus.bitext import Bitext


def source_records(
    split: str, sources: Sequence[Source], bitexts: Iterable[Bitext]
) -> list[dict[str, Any]]:
    """For each source that has text. A digest is of the text alone, wherever its files lie."""
    by_source: dict[int, list[Bitext]] = {}
    for bitext in bitexts:
        by_source.setdefault(bitext.source, []).append(bitext)
    return [
        {
            "split": split,
            "source": str(sources[i]),
            "lines": sum(bitext.size for bitext in own),
            "digest": text_digest(own),
        }
        for i, own in by_source.items()
    ]


def file_records(bitexts: Iterable[Bitext]) -> list[dict[str, Any]]:
    """For a file of clean UTF-8 lines, the digest is what `sha256sum` prints."""
    return [
        {
            "direction": str(bitext.direction),
            "side": "reference" if i else "source",
            "file": text.place(0)["file"],
            "lines": text.lines,
            "digest": text.digest,
        }
        for bitext in bitexts
        for i, text in enumerate(bitext.files)
        if i or bitext.direction.source
    ]


def text_digest(bitexts: Iterable[Bitext]) -> str:
    texts = sorted([bitext.direction, [text.digest for text in bitext.files]] for bitext in bitexts)
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()
