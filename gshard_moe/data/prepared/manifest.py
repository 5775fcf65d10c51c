"""The manifest of a prepared folder: what it was made from, what it holds, and what was found."""

import collections
import functools
import hashlib
import json
from typing import Any, Self

import pydantic

from gshard_moe.config import DataConfig, Direction
from gshard_moe.data.corpus.source_report import SourceReport
from gshard_moe.data.prepared.shards import RowFormat
from gshard_moe.data.tokenizers.growth import Change
from gshard_moe.data.tokenizers.imported import read_vocabulary
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import RunError, UserError
from gshard_moe.storage.cache import json_digest
from gshard_moe.storage.objects import Blob, Store, short_digest
from gshard_moe.storage.paths import as_path
from gshard_moe.storage.writes import write_file

FORMAT_VERSION = 1
REMAKE = "Run `gshard-moe prepare` again, which remakes only what is damaged."

_NAME = "manifest.json"


class Findings(pydantic.BaseModel):
    """What looks wrong with one bitext."""

    counts: collections.Counter[str]
    examples: dict[str, list[dict[str, Any]]]
    misaligned: list[dict[str, Any]]
    warnings: list[str]


class Entry(pydantic.BaseModel, frozen=True):
    """One bitext. That of a dev or test set has `copies`, and any other has `shards`."""

    split: str
    source: int
    direction: Direction
    tag: str | None
    origin: str
    size: int
    digests: list[str]
    findings: Findings
    tokenization: str = ""
    shards: list[tuple[str, list[int]]] = []  # for each file: a key, and the rows of each shard
    copies: list[str] = []  # the name of each side's file, which holds its checksum

    @property
    def pairs(self) -> int:
        """Those that training does not skip."""
        return self.findings.counts["pairs"]

    @property
    def rows(self) -> int:
        return self.findings.counts["rows"]


class Manifest(pydantic.BaseModel, frozen=True):
    data: DataConfig
    row_format: RowFormat
    reports: list[SourceReport]
    entries: list[Entry]
    place: str = ""  # where it was written
    vocabulary: dict[str, str] = {}  # the checksum of each of its files
    parent: str | None = None  # the digest of the vocabulary that it grew from, for fine-tuning
    growth: list[Change] = []

    @classmethod
    def find(cls, store: Store) -> "Manifest | None":
        blob = Blob.find(store.path(_NAME))
        return _read(store, blob) if blob else None

    def with_vocabulary(self, store: Store, vocabulary: Vocabulary) -> Self:
        files = vocabulary.files()
        checksums = {name: checksum(content) for name, content in files.items()}
        new = self.model_copy(update={"vocabulary": checksums})
        for name, content in files.items():
            write_file(as_path(store.path(new._vocabulary_file(name))), content)
        return new

    def read_vocabulary(self, store: Store) -> Vocabulary:
        def read(name: str) -> bytes:
            content = store.get(own := self._vocabulary_file(name))
            if content is None or checksum(content) != self.vocabulary[name]:
                raise RunError(
                    f"{store.path(own)} is damaged or missing. Put it back from a run that trained "
                    "on this folder, or prepare the corpus in a new one."
                )
            return content

        return read_vocabulary(read, store.root)

    def _vocabulary_file(self, name: str) -> str:
        """Each version has a folder of its own, so that an earlier manifest stays whole."""
        return f"vocabulary/{short_digest(self.vocabulary)}/{name}"

    def write(self, store: Store) -> None:
        content = {"format_version": FORMAT_VERSION, **self.model_dump(mode="json")}
        sealed = content | {"checksum": json_digest(content)}
        write_file(as_path(store.root) / _NAME, json.dumps(sealed).encode())


def tokenization(vocabulary: Vocabulary, direction: Direction, tag: str | None) -> str:
    """A digest of all that decides a bitext's ids. One more language may leave it as it is."""
    framed = vocabulary.encode(direction, [""], [""], 100, tag)
    tokenizers = [side.digest for side in vocabulary.sides]
    parts = [tokenizers, vocabulary.normalizes, [list(ids) for ids in framed]]
    return json_digest([*parts, vocabulary.prompt] if vocabulary.is_joined else parts)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@functools.lru_cache(1)
def _read(store: Store, version: Blob) -> Manifest:
    try:
        content = dict(json.loads(store.get(_NAME) or b""))
    except (ValueError, TypeError):
        content = {}
    if content.pop("checksum", None) != json_digest(content):
        raise UserError(
            f"{version.location} is damaged, or not from gshard-moe. Put it back, or prepare the "
            "corpus in a new folder."
        )
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(f"{store.root} was prepared by a later gshard-moe. Upgrade this one.")
    return Manifest.model_validate(content)
