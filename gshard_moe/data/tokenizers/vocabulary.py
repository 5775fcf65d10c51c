"""The ids that a model reads and writes: SentencePiece's, then an end mark and the tags.

Keeping our ids outside SentencePiece lets any given model serve, and no text can spell a tag.
"""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from etils import epath

from gshard_moe.cache import cached
from gshard_moe.config import DataConfig, Direction
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.files.download import find_file
from gshard_moe.data.files.lines import one_line
from gshard_moe.data.tokenizers.pieces import Pieces, train_pieces
from gshard_moe.data.tokenizers.ragged import Ragged
from gshard_moe.errors import UserError, suggest

log = logging.getLogger(__name__)

_INDEX, _MODEL, _TARGET_MODEL = (
    "vocabulary.json",
    "sentencepiece.model",
    "sentencepiece.target.model",
)
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    source: Pieces
    target: Pieces  # the same object when shared
    target_languages: tuple[str, ...]
    tags: tuple[str, ...] = ()  # of sources, as for back-translated text

    @property
    def sizes(self) -> tuple[int, int | None]:
        """Of the source, and of the target if it has its own."""
        extra = 1 + len(self.target_languages) + len(self.tags)
        shared = self.source is self.target
        return self.source.size + extra, None if shared else self.target.size + extra

    @property
    def ends(self) -> tuple[int, int]:
        """The end-of-sentence ids of source and target."""
        return self.source.size, self.target.size

    @functools.cached_property
    def digest(self) -> str:
        parts = [self.source.digest, self.target.digest, self.target_languages, self.tags]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def start(self, language: str) -> int:
        """The decoder's first input: the tag of the target language."""
        return self.target.size + 1 + self._language_index(language)

    def choose_language(self, language: str | None, argument: str) -> str:
        """One of the target languages; by default the only one."""
        names = self.target_languages
        if language is None and len(names) > 1:
            raise UserError(
                f"This model writes several languages, so give a {argument}. "
                f"Choose from: {', '.join(names)}."
            )
        return names[self._language_index(language or names[0])]

    def encode(
        self,
        direction: Direction,
        sources: Sequence[str],
        targets: Sequence[str],
        row_length: int,
        tag: str | None = None,
    ) -> tuple[Ragged, Ragged]:
        """Both sides. For a language model the sources are empty, and long lines fill many rows."""
        target_ids = self.target.ragged(targets).framed([], self.target.size)
        if direction.source:
            prefix = self._prefix(direction.target, tag)
            return self.source.ragged(sources).framed(prefix, self.source.size), target_ids
        parts = target_ids.cut(row_length)
        return Ragged.of([[]] * len(parts)), parts

    def encode_source(
        self, sentences: Sequence[str], target_language: str, tag: str | None = None
    ) -> list[list[int]]:
        prefix = self._prefix(target_language, tag)
        return list(self.source.ragged(sentences).framed(prefix, self.source.size))

    def _prefix(self, target_language: str, tag: str | None) -> list[int]:
        first_tag = self.source.size + 1
        prefix = [first_tag + self._language_index(target_language)]
        if len(self.target_languages) == 1:
            prefix = []  # it would say nothing
        if tag is not None:
            if tag not in self.tags:
                raise UserError(f"This model was not made with the source tag '{tag}'.")
            prefix.append(first_tag + len(self.target_languages) + self.tags.index(tag))
        return prefix

    def encode_target(self, sentences: Sequence[str]) -> list[list[int]]:
        return list(self.target.ragged(sentences).framed([], self.target.size))

    def decode_target(self, ids: Sequence[int]) -> str:
        """One line of text, from ids without the end mark."""
        return one_line(self.target.decode(ids))

    def piece(self, number: int, side: str) -> str:
        """How an id of the `source` or `target` side is shown."""
        pieces = self.source if side == "source" else self.target
        if number < pieces.size:
            return pieces.piece(int(number))
        return f"<{('/s', *self.target_languages, *self.tags)[number - pieces.size]}>"

    def writable(self) -> np.ndarray:
        """For each id up to the end mark, whether a translation may hold it."""
        allowed_V = np.ones(self.target.size + 1, bool)
        allowed_V[self.target.textless()] = False
        return allowed_V

    def extended(self, corpus: Corpus) -> tuple[Self, list[int]]:
        """With the tags that `corpus` needs; and for each of its tags, an old one to start from."""
        languages, tags = _tags_of(corpus)
        new_languages = [name for name in languages if name not in self.target_languages]
        new_tags = [name for name in tags if name not in self.tags]
        split, end = len(self.target_languages), len(self.target_languages) + len(self.tags)
        parents = [*range(split), *[0] * len(new_languages), *range(split, end)]
        return dataclasses.replace(
            self,
            target_languages=(*self.target_languages, *new_languages),
            tags=(*self.tags, *new_tags),
        ), parents + [0] * len(new_tags)

    def _language_index(self, language: str) -> int:
        if language not in self.target_languages:
            hint = suggest(language, self.target_languages)
            raise UserError(f"This model does not write '{language}'. {hint}")
        return self.target_languages.index(language)

    def files(self) -> dict[str, bytes]:
        """What `load` reads from a folder."""
        models = {_MODEL: self.source.model}
        if self.target is not self.source:
            models[_TARGET_MODEL] = self.target.model
        index = {
            "models": list(models),
            "target_languages": self.target_languages,
            "tags": self.tags,
        }
        return {**models, _INDEX: json.dumps(index, indent=2).encode()}

    @classmethod
    def load(cls, folder: epath.Path) -> Self:
        return cls.from_files(lambda name: (folder / name).read_bytes(), folder)

    @classmethod
    def from_files(cls, read: Callable[[str], bytes], folder: epath.Path) -> Self:
        try:
            index = json.loads(read(_INDEX))
            models = [Pieces(read(name), folder / name) for name in index["models"]]
        except (OSError, json.JSONDecodeError) as error:
            raise UserError(f"Cannot read the vocabulary in {folder}: {error}.") from None
        return cls(models[0], models[-1], tuple(index["target_languages"]), tuple(index["tags"]))


def build_vocabulary(config: DataConfig, corpus: Corpus) -> Vocabulary:
    """Loads the SentencePiece models that the config gives, and trains the others."""
    vocab = config.vocab
    languages, tags = _tags_of(corpus)

    def pieces(given: str | None, size: int, sides: tuple[int, ...]) -> Pieces:
        if given:
            return load_pieces(given, config)
        return _trained(config, corpus, size - 1 - len(languages) - len(tags), sides)

    if vocab.shared:
        source = target = pieces(vocab.model, vocab.size, (0, 1) if corpus.translates else (1,))
    else:
        source = pieces(vocab.model, vocab.size, (0,))
        target = pieces(vocab.target_model, vocab.target_size or vocab.size, (1,))
    return Vocabulary(source, target, languages, tags)


def _tags_of(corpus: Corpus) -> tuple[tuple[str, ...], tuple[str, ...]]:
    languages, tags = {b.direction.target for b in corpus}, {b.tag for b in corpus if b.tag}
    return tuple(sorted(languages)), tuple(sorted(tags))


def load_pieces(name: str, config: DataConfig) -> Pieces:
    if not (file := find_file(name, config.checksums)):
        raise UserError(f"No SentencePiece model at {name}; check data.vocab.")
    file.checked_start()
    return Pieces(b"".join(file.chunks()), name)


def _trained(config: DataConfig, corpus: Corpus, size: int, sides: tuple[int, ...]) -> Pieces:
    """Trains on pairs drawn as training draws them, so that small languages get their share."""
    counts = [bitext.size for bitext in corpus]
    total = min(sum(counts), config.vocab.sample_sentences // len(sides))
    quotas = [max(1, round(total * s)) for s in corpus.shares(counts)]

    def train() -> bytes:
        log.info("Training a vocabulary of up to %d pieces", size)
        drawn = (b.sample(quota) for b, quota in zip(corpus, quotas, strict=True))
        sample = [line[side] for lines in drawn for line in lines for side in sides]
        return train_pieces(sample, size)

    key = [_VERSION, size, quotas, [[b.files[side].digest for side in sides] for b in corpus]]
    entry = cached("vocabularies", key, lambda new: (new / _MODEL).write_bytes(train()))
    return Pieces((entry / _MODEL).read_bytes())
