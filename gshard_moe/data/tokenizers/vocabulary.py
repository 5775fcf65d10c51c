"""The ids that a model reads and writes: SentencePiece's, then an end mark and the tags.

Keeping our ids outside SentencePiece lets any given model serve, and no text can spell a tag.
"""

import dataclasses
import functools
import json
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from gshard_moe.config import DataConfig, DecodeConfig, Direction
from gshard_moe.data.corpus.mixture import Corpus, Mixture
from gshard_moe.data.files.download import find_file
from gshard_moe.data.files.lines import one_line
from gshard_moe.data.tokenizers.pieces import Pieces, train_pieces
from gshard_moe.data.tokenizers.prompts import around_source
from gshard_moe.data.tokenizers.protocol import NewPiece, Ragged, Tokenizer
from gshard_moe.errors import UserError, suggest
from gshard_moe.storage.cache import cached, json_digest
from gshard_moe.text.normalization import normalize_each

log = logging.getLogger(__name__)

INDEX = "vocabulary.json"
_MODEL, _TARGET_MODEL = "sentencepiece.model", "sentencepiece.target.model"
FILES = INDEX, _MODEL, _TARGET_MODEL
LANGUAGE_MARK = "<lang:{}>"
_END = "</s>"
_CONTROL_BYTE = re.compile("<0x([01].|7F)>")
_VERSION = 1
_SMALLEST = 300  # vocabulary that can be trained, since 256 of its pieces are bytes

# For the source's table and the target's: the old rows whose mean a changed row starts from.
Origins = tuple[dict[int, list[int]], dict[int, list[int]]]


class Frame(NamedTuple):
    """What a translator without an encoder reads around a source: ids, text, text and ids."""

    prefix: list[int]
    before: str
    after: str
    suffix: list[int]


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A run's tokenizers, and the marks that frame a sentence. An imported model has its own."""

    source: Tokenizer
    target: Tokenizer  # the same object when shared
    target_languages: tuple[str, ...]
    tags: tuple[str, ...] = ()  # that mark a source's text, for example as back-translated
    # The source's and the target's id of each mark after which pieces were added.
    inner_marks: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    normalizes: bool = True
    is_tuned_on_bytes: bool = False  # fine-tuning met letters that have no piece
    prompt: str | None = None  # `data.prompt`, which only a translator without an encoder has

    @functools.cached_property
    def _marks(self) -> dict[str, Sequence[int]]:
        """The source's and the target's id of the end mark and of each tag."""
        names = [_END, *map(_language_mark, self.target_languages), *map(tag_mark, self.tags)]
        outer = enumerate(name for name in names if name not in self.inner_marks)
        ids = {name: (self.source.size + i, self.target.size + i) for i, name in outer}
        return {**self.inner_marks, **ids}

    @property
    def sides(self) -> tuple[Tokenizer, Tokenizer]:
        return self.source, self.target

    @property
    def sizes(self) -> tuple[int, int | None]:
        """The number of source ids, and of target ids if the target has its own table."""
        extra = len(self._marks) - len(self.inner_marks)
        shared = self.source is self.target
        return self.source.size + extra, None if shared else self.target.size + extra

    @property
    def ends(self) -> tuple[int, int]:
        """The end-of-sentence ids of source and target."""
        source, target = self._marks[_END]
        return source, target

    @property
    def names_source(self) -> bool:
        """Whether a sentence's ids depend on the language that it is in."""
        return "{source_lang}" in (self.prompt or "")

    @property
    def is_joined(self) -> bool:
        """Whether a source and its target make one sequence."""
        return self.prompt is not None

    def with_prompt(self, prompt: str | None) -> Self:
        return self if prompt == self.prompt else dataclasses.replace(self, prompt=prompt)

    def pair_length(self, source: ArrayLike, target: ArrayLike) -> Any:
        """The places that a pair takes in a row, where a prompt and its target share one."""
        return np.add(source, target) - 1 if self.is_joined else np.maximum(source, target)

    @functools.cached_property
    def digest(self) -> str:
        parts = [self.source.digest, self.target.digest, self.target_languages, self.tags]
        return json_digest(parts)

    @property
    def reads_bytes(self) -> bool:
        """Whether the model has learnt to read letters that are spelled in bytes."""
        return self.is_tuned_on_bytes or not self.models()[0].has_every_character()

    def normalized(self, texts: Sequence[str]) -> list[str]:
        """The texts as training reads them: normalised, unless `data.normalize` is off."""
        return normalize_each(texts) if self.normalizes else list(texts)

    def start(self, language: str) -> int:
        """The decoder's first input: the tag of the target language."""
        return self._marks[_language_mark(self.choose_language(language, "language"))][1]

    def text_start(self, language: str) -> list[int]:
        """What a language model reads before a text."""
        return [self.start(language)]

    def source_prefix(self, direction: Direction, tag: str | None = None) -> list[int]:
        """The ids before each source."""
        names = [_language_mark(self.choose_language(direction.target, "language"))]
        if len(self.target_languages) == 1:
            names = []  # a model with one target language needs no tag
        return [*(self._marks[name][0] for name in names), *self._tag_ids(tag)]

    def target_prefix(self, language: str) -> list[int]:
        """The id that each translation must begin with, if there is one."""
        return []

    def choose_language(self, language: str | None, argument: str) -> str:
        """Checks a target language, or picks the only one. `argument` is named in errors."""
        names = self.target_languages
        if language is None and len(names) > 1:
            raise UserError(
                f"This model writes several languages, so give a {argument}. "
                f"Choose from: {', '.join(names)}."
            )
        if language and language not in names:
            raise UserError(f"This model does not write '{language}'. {suggest(language, names)}")
        return language or names[0]

    def choose_source(self, language: str | None, trained: Collection[str]) -> str:
        """Checks a source language. The default is the only `trained` one, or else ""."""
        if language is not None and language not in trained:
            hint = suggest(language, trained)
            raise UserError(f"This model does not translate from '{language}'. {hint}")
        if not language and len(trained) != 1 and self.names_source:
            raise UserError("This model must be told the source's language, so give a source_lang.")
        return language or (min(trained) if len(trained) == 1 else "")

    def is_zero_shot(self, direction: Direction, trained: Collection[Direction]) -> bool:
        """Whether the model is known never to have been trained on this direction."""
        return bool(direction.source) and direction not in trained

    def encode(
        self,
        direction: Direction,
        sources: Sequence[str],
        targets: Sequence[str],
        row_length: int,
        tag: str | None = None,
    ) -> tuple[Ragged, Ragged]:
        """The ids of both sides. A language model has empty sources, and its long lines are cut."""
        sources, targets = self.normalized(sources), self.normalized(targets)
        return self.encode_normalized(direction, sources, targets, row_length, tag)

    def encode_normalized(
        self,
        direction: Direction,
        sources: Sequence[str],
        targets: Sequence[str],
        row_length: int,
        tag: str | None,
    ) -> tuple[Ragged, Ragged]:
        target_ids = self._framed_targets(direction.target, targets)
        if direction.source:
            return self.framed_sources(direction, sources, tag), target_ids
        parts = target_ids.cut(row_length)
        return Ragged.of([[]] * len(parts)), parts

    def encode_pairs(
        self, direction: Direction, sources: Sequence[str], targets: Sequence[str], tag: str | None
    ) -> tuple[Ragged, Ragged]:
        """For a translator, whose source language may be unknown."""
        source_ids = self.framed_sources(direction, self.normalized(sources), tag)
        return source_ids, self._framed_targets(direction.target, self.normalized(targets))

    def framed_sources(self, direction: Direction, texts: Sequence[str], tag: str | None) -> Ragged:
        """All that a translator reads before it writes. The texts are not normalised here."""
        if self.is_joined:
            prefix, before, after, suffix = self.frame(direction, tag)
            return self._in_prompt(before, texts, after).framed(prefix, *suffix)
        return self.source.ragged(texts).framed(self.source_prefix(direction, tag), self.ends[0])

    def frame(self, direction: Direction, tag: str | None = None) -> Frame:
        """The target language's mark stands on both sides, and so ends the source."""
        assert self.prompt is not None
        before, after = around_source(self.prompt.replace("\n", " "), direction)
        mark = self.start(direction.target)
        return Frame([mark], before, after, [*self._tag_ids(tag), mark])

    def _in_prompt(self, before: str, texts: Sequence[str], after: str) -> Ragged:
        return self.source.ragged([before + text + after for text in texts])

    def _tag_ids(self, tag: str | None) -> list[int]:
        return [] if tag is None else [self._marks[self._tag_mark(tag)][0]]

    def target_ids(self, texts: Sequence[str]) -> Ragged:
        """Of translations or their beginnings, with nothing around them."""
        return self.target.ragged(texts)

    def _framed_targets(self, language: str, texts: Sequence[str]) -> Ragged:
        return self.target_ids(texts).framed(self.target_prefix(language), self.ends[1])

    def encode_target(self, sentences: Sequence[str]) -> list[list[int]]:
        return list(self.target.ragged(self.normalized(sentences)).framed([], self.ends[1]))

    def decode_target(self, ids: Sequence[int]) -> str:
        """One line of text, from ids without the end mark."""
        return one_line(self.target.decode(ids))

    def piece(self, number: int, side: str) -> str:
        """How an id of the `source` or `target` side is shown."""
        own = int(side == "target")
        for name, ids in self._marks.items():
            if ids[own] == number:
                return re.sub(r"^<\w+:", "<", name)
        return self.sides[own].piece(int(number))

    def tokens(self, side: int) -> list[str]:
        """The token of each row of the source's (0) or the target's (1) table, once `sealed`."""
        tokenizer, rows = self.sides[side], self.sizes[side] or self.sizes[0]
        return [tokenizer.piece(i) if i < tokenizer.size else f"<unused_{i}>" for i in range(rows)]

    def writable(self) -> np.ndarray:
        """A mask of the ids that a translation may contain. Ids beyond its end may not occur."""
        allowed_V = np.ones(max(self.target.size, self.ends[1] + 1), bool)
        allowed_V[self.target.textless()] = False
        allowed_V[self.ends[1]] = True
        return allowed_V

    def forbidden(self, decode: DecodeConfig) -> list[int]:
        """The writable ids that these settings rule out."""
        byte_ids = self.target.byte_ids()
        # The unknown piece would be a hole in a word: T5 writes Öffnen as <unk>ffnen.
        ids = [] if decode.verbatim else sorted(set(byte_ids) & set(self.target.textless()))
        if (
            decode.samples
        ):  # sampling hits every rare byte sooner or later, and a NUL spoils a corpus
            ids += [i for i in byte_ids if _CONTROL_BYTE.fullmatch(self.target.piece(i))]
        return ids

    def closing(self, ends_at_line: bool) -> list[int]:
        """The ids after which an output is over, apart from the end mark."""
        return []

    def extended(self, corpus: Mixture[Any]) -> tuple[Self, Origins]:
        """Adds the languages and tags of `corpus`.

        Their embeddings start from that of the first target language.
        """
        languages, tags = _tags_of(corpus)
        wider = dataclasses.replace(
            self,
            target_languages=tuple(dict.fromkeys([*self.target_languages, *languages])),
            tags=tuple(dict.fromkeys([*self.tags, *tags])),
            normalizes=corpus.config.normalize,
            prompt=corpus.config.prompt,
        )
        first = self._marks[_language_mark(self.target_languages[0])]
        pairs = [(ids, self._marks.get(name, first)) for name, ids in wider._marks.items()]
        source, target = ({new[side]: [old[side]] for new, old in pairs} for side in (0, 1))
        return wider, (source, target)

    def sealed(self) -> Self:
        """Moves the marks into the SentencePiece models, so that adding pieces keeps their ids."""
        outer = [name for name in self._marks if name not in self.inner_marks]
        return self._appended((0, 1), outer, [], inner_marks=self._marks)

    def with_pieces(self, side: int, pieces: Sequence[NewPiece]) -> Self:
        """Adds pieces for the source (0) or the target (1). Call `sealed` first to keep all ids."""
        return self._appended((side,), [], pieces)

    def _appended(
        self, sides: Sequence[int], marks: Sequence[str], pieces: Sequence[NewPiece], **changes: Any
    ) -> Self:
        models = self.models()
        for i in {side % len(models) for side in sides}:
            models[i] = models[i].appended(marks, pieces)
        return dataclasses.replace(self, source=models[0], target=models[-1], **changes)

    def _tag_mark(self, tag: str) -> str:
        if tag not in self.tags:
            hint = suggest(tag, self.tags) if self.tags else "It was trained without tags."
            raise UserError(f"This model was not made with the source tag '{tag}'. {hint}")
        return tag_mark(tag)

    def models(self) -> list[Pieces]:
        """The SentencePiece models that we trained or were given: one, or one for each side."""
        sides = [self.source] if self.source is self.target else [self.source, self.target]
        return [side for side in sides if isinstance(side, Pieces)]

    def files(self) -> dict[str, bytes]:
        """The files that store it in a run folder, by name."""
        named = zip((_MODEL, _TARGET_MODEL), self.models(), strict=False)
        models = {name: pieces.model for name, pieces in named}
        index = {
            "models": list(models),
            "target_languages": self.target_languages,
            "tags": self.tags,
            "inner_marks": self.inner_marks,
            "normalizes": self.normalizes,
            "is_tuned_on_bytes": self.is_tuned_on_bytes,
            "prompt": self.prompt,
        }
        return {**models, INDEX: json.dumps(index, indent=2).encode()}

    @classmethod
    def from_index(
        cls, index: Mapping[str, Any], read: Callable[[str], bytes], folder: object
    ) -> Self:
        models = [Pieces(read(name), f"{folder}/{name}") for name in index["models"]]
        languages, tags = tuple(index["target_languages"]), tuple(index["tags"])
        rest = {key: index[key] for key in ("inner_marks", "normalizes", "is_tuned_on_bytes")}
        return cls(models[0], models[-1], languages, tags, **rest, prompt=index.get("prompt"))


def _language_mark(language: str) -> str:
    return LANGUAGE_MARK.format(language)


def tag_mark(tag: str) -> str:
    return f"<tag:{tag}>"


def build_vocabulary(config: DataConfig, corpus: Corpus) -> Vocabulary:
    """Loads the SentencePiece models that the config gives, and trains the others."""
    vocab = config.vocab
    languages, tags = _tags_of(corpus)

    def pieces(given: str | None, size: int, sides: tuple[int, ...]) -> Pieces:
        if given:
            return load_pieces(given, config)
        if size < _SMALLEST:
            raise UserError(f"A size in data.vocab must be at least {_SMALLEST}; got {size}.")
        return _trained(config, corpus, size - 1 - len(languages) - len(tags), sides)

    if vocab.shared:
        source = target = pieces(vocab.model, vocab.size, (0, 1) if corpus.translates else (1,))
    else:
        source = pieces(vocab.model, vocab.size, (0,))
        target = pieces(vocab.target_model, vocab.target_size or vocab.size, (1,))
    normalizes = corpus.config.normalize
    return Vocabulary(source, target, languages, tags, normalizes=normalizes, prompt=config.prompt)


def _tags_of(corpus: Mixture[Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return tuple(sorted({direction.target for direction in corpus.sizes})), tuple(corpus.tags)


def load_pieces(name: str, config: DataConfig) -> Pieces:
    if not (file := find_file(name, config.checksums)):
        raise UserError(f"No SentencePiece model at {name}; check data.vocab.")
    file.checked_start()
    return Pieces(b"".join(file.chunks()), name)


def sample_text(corpus: Corpus, sides: Sequence[int], most: int) -> list[str]:
    texts = corpus.sample(sides, most)
    return normalize_each(texts) if corpus.config.normalize else texts


def _trained(config: DataConfig, corpus: Corpus, size: int, sides: tuple[int, ...]) -> Pieces:
    most, algorithm = config.vocab.sample_sentences, config.vocab.algorithm

    def train() -> bytes:
        log.info("Training a vocabulary of up to %d pieces", size)
        return train_pieces(sample_text(corpus, sides, most), size, algorithm)

    quotas = corpus.quotas(most // len(sides))
    digests = [[bitext.files[side].digest for side in sides] for bitext in corpus]
    key = [_VERSION, algorithm, size, quotas, digests, corpus.config.normalize]
    entry = cached("vocabularies", key, lambda new: (new / _MODEL).write_bytes(train()))
    return Pieces((entry / _MODEL).read_bytes())
