"""The token cache: a bitext, tokenised and packed once into a file of equal rows."""

import collections
import itertools
import json
from pathlib import Path

import numpy as np

from gshard_moe.data.bitext import Bitext
from gshard_moe.data.cache import cached
from gshard_moe.data.packing import pack
from gshard_moe.data.vocabulary import Vocabulary

_VERSION = 1
_CHUNK_PAIRS = 50_000


class CachedRows:
    """A sequence of [2,L] arrays. `counts` has the pairs kept and those skipped, by reason."""

    def __init__(self, bitext: Bitext, vocabulary: Vocabulary, length: int) -> None:
        texts = [file.digest for file in bitext.files[:2]]
        key = [_VERSION, texts, vocabulary.digest, bitext.direction.target, bitext.tag, length]
        entry = cached("rows", key, lambda new: _write(new, bitext, vocabulary, length))
        self.counts = collections.Counter(json.loads((entry / "counts.json").read_text()))
        self.digest = entry.name
        self.length = length
        self._path = str(entry / "rows.int32")

    def __len__(self) -> int:
        return self.counts["rows"]

    def __getitem__(self, index: int) -> np.ndarray:
        # Opened for each row: a thousand directions would need too many open files.
        size = 2 * self.length * 4
        with open(self._path, "rb", buffering=0) as file:
            file.seek(index * size)
            return np.frombuffer(file.read(size), np.int32).reshape(2, self.length)


def _write(folder: Path, bitext: Bitext, vocabulary: Vocabulary, length: int) -> None:
    counts: collections.Counter[str] = collections.Counter()
    lines = bitext.lines()
    with (folder / "rows.int32").open("wb") as file:
        while chunk := list(itertools.islice(lines, _CHUNK_PAIRS)):
            texts = [line for line in chunk if line[0] and line[1]]
            language = bitext.direction.target
            sources = vocabulary.encode_source([line[0] for line in texts], language, bitext.tag)
            targets = vocabulary.encode_target([line[1] for line in texts])
            kept = [i for i in range(len(texts)) if max(len(sources[i]), len(targets[i])) <= length]
            rows_R2L = pack([sources[i] for i in kept], [targets[i] for i in kept], length)
            file.write(rows_R2L.tobytes())
            counts.update(
                rows=len(rows_R2L),
                pairs=len(kept),
                empty=len(chunk) - len(texts),
                too_long=len(texts) - len(kept),
            )
    (folder / "counts.json").write_text(json.dumps(counts))
