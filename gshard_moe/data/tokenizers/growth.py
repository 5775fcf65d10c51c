"""Growing a vocabulary for fine-tuning: new tags, missing characters and more pieces."""

import collections
import dataclasses
import json
import logging
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import regex
import tokenizers

from gshard_moe.config import Config, VocabConfig
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.tokenizers.protocol import SPACE, NewPiece, Tokenizer
from gshard_moe.data.tokenizers.vocabulary import Vocabulary, sample_text
from gshard_moe.errors import UserError

log = logging.getLogger(__name__)

_LETTERS = regex.compile(rf"{SPACE}?[\p{{L}}\p{{M}}]*")  # only these merge: no digits or signs
_FIRST_SYMBOL = 0x10000
_MOST_PARTS = 12
_MOST_LIKE = 1024  # old pieces from which new ones are drawn
_BYTE_SHARE = 0.001  # of the tokens, from which on a model learns to read bytes


class Drawn(NamedTuple):
    """New ids whose embeddings are drawn at random, to resemble those of the old ids `like`."""

    ids: Sequence[int]
    like: Sequence[int]


Rows = Drawn | dict[int, list[int]]  # the dict has, for each new id, the old ids that it replaces
Change = tuple[Rows, Rows]  # of the source's table and the target's


def vocabulary_for(
    config: Config, parent_config: Config, old: Vocabulary, corpus: Corpus
) -> tuple[Vocabulary, list[Change]]:
    """The parent's vocabulary, grown as `corpus` and `config` need, and what changed."""
    vocab = config.data.vocab
    sizes = _wanted_sizes(vocab, parent_config.data.vocab, old)
    vocabulary, tag_origins = old.extended(corpus)
    if added := [name for name in vocabulary.target_languages if name not in old.target_languages]:
        log.info("New languages for this model: %s", ", ".join(added))
    if not vocabulary.reads_bytes and _has_many_bytes(vocabulary, corpus):
        vocabulary = dataclasses.replace(vocabulary, is_tuned_on_bytes=True)
    changes: list[Change] = []
    if config.train.objective != "distillation":  # a student must keep its teacher's tokens
        vocabulary, changes = _with_lost_characters(vocabulary, corpus)
    if sizes:
        vocabulary, more = grown(vocabulary, corpus, sizes, vocab.sample_sentences)
        changes += more
    if changes:
        count = len(new_ids(changes, 1)) + (len(new_ids(changes, 0)) if old.sizes[1] else 0)
        log.info("The vocabulary gets %s new pieces", f"{count:,}")
    return vocabulary, [tag_origins, *changes]


def new_ids(changes: Sequence[Change], side: int) -> set[int]:
    """The rows of the source's (0) or the target's (1) table that are new or have moved."""
    found: set[int] = set()
    for rows in (change[side] for change in changes):
        found.update(rows.ids if isinstance(rows, Drawn) else (i for i in rows if rows[i] != [i]))
    return found


def _has_many_bytes(vocabulary: Vocabulary, corpus: Corpus) -> bool:
    tokenizer, excess = vocabulary.source, 0.0
    for bitext, share in zip(corpus, corpus.shares([own.size for own in corpus]), strict=True):
        texts = vocabulary.normalized(list(bitext.files[0].sample.values()))
        is_byte_T = np.isin(tokenizer.ragged(texts).token_T, tokenizer.byte_ids())
        excess += share * (is_byte_T.sum() - _BYTE_SHARE * len(is_byte_T)) / max(len(texts), 1)
    return excess > 0


def _with_lost_characters(
    vocabulary: Vocabulary, corpus: Corpus
) -> tuple[Vocabulary, list[Change]]:
    """Adds a piece for each character of the corpus that the tokenizer would lose."""
    changes = []
    for sides in _sides_by_tokenizer(vocabulary, corpus):
        side = sides[0]
        lost = _lost_characters(vocabulary, sides, corpus)
        if lost:
            vocabulary = vocabulary.sealed()
            old = vocabulary.sides[side]
            vocabulary = vocabulary.with_pieces(side, list(map(NewPiece, lost)))
            if ids := range(old.size, vocabulary.sides[side].size):
                changes.append(_change(vocabulary, sides, Drawn(ids, _inner_pieces(old))))
    return vocabulary, changes


def grown(
    vocabulary: Vocabulary, corpus: Corpus, sizes: Sequence[int | None], sample: int
) -> tuple[Vocabulary, list[Change]]:
    """Adds pieces up to `sizes`, the source's and the target's as in `Vocabulary.sizes`."""
    vocabulary, changes = vocabulary.sealed(), []
    shares_table = vocabulary.sizes[1] is None
    for sides in _sides_by_tokenizer(vocabulary, corpus):
        side = sides[0]
        room = (sizes[0 if shares_table else side] or 0) - vocabulary.sides[side].size
        if shares_table and sides == (0,):  # the target's turn is yet to come
            room //= 2
        if room > 0:
            sentences = vocabulary.normalized(sample_text(corpus, sides, sample))
            vocabulary, own = _grow(vocabulary, side, sentences, room)
            changes += [_change(vocabulary, sides, rows) for rows in own]
    return vocabulary, changes


def _wanted_sizes(
    new: VocabConfig, old: VocabConfig, vocabulary: Vocabulary
) -> tuple[int | None, int | None] | None:
    """The sizes to which the parent's vocabulary should grow, if any. Refuses other changes."""
    changed = [key for key, value in new if value != getattr(old, key)]
    sizes = dict(zip(("size", "target_size"), vocabulary.sizes, strict=True))
    for key in changed:
        has, wanted = sizes.get(key), getattr(new, key)
        can_grow = has and wanted
        if can_grow and wanted < has:
            raise UserError(
                f"data.vocab.{key} is {wanted:,}, but the vocabulary has {has:,} ids already. "
                "Fine-tuning can only add pieces, so raise the key or leave it out."
            )
        if not (can_grow or (key == "sample_sentences" and sizes.keys() & changed)):
            raise UserError(
                f"data.vocab.{key} can have no effect, as fine-tuning keeps the vocabulary and can "
                "only add pieces to it. Leave the key out."
            )
    size, target_size = (getattr(new, key) if key in changed else None for key in sizes)
    return (size, target_size) if changed else None


def _sides_by_tokenizer(vocabulary: Vocabulary, corpus: Corpus) -> list[tuple[int, ...]]:
    """For each tokenizer, the sides of the text that it reads."""
    if vocabulary.source is vocabulary.target:
        return [(0, 1) if corpus.translates else (1,)]
    return [(0,), (1,)]


def _change(vocabulary: Vocabulary, sides: Sequence[int], rows: Rows) -> Change:
    tables = (0, 1) if vocabulary.sizes[1] is None else sides
    return rows if 0 in tables else {}, rows if 1 in tables else {}


def _inner_pieces(tokenizer: Tokenizer) -> list[int]:
    """A sample of the pieces that do not start a word, and so resemble a new character."""
    others = {*tokenizer.textless(), *tokenizer.byte_ids()}
    ids = [i for i in range(tokenizer.size) if i not in others]
    ids = [i for i in ids if not tokenizer.piece(i).startswith(SPACE)]
    return ids[:: len(ids) // _MOST_LIKE + 1]


def _grow(
    vocabulary: Vocabulary, side: int, sentences: Sequence[str], room: int
) -> tuple[Vocabulary, list[Rows]]:
    """Adds up to `room` pieces: first the characters that are spelled in bytes, then merges."""
    old = vocabulary.sides[side]
    replaced = {old.piece(i): [i] for i in range(old.size)}
    characters = dict(list(_byte_characters(old, sentences))[:room])
    replaced = characters | replaced
    vocabulary = vocabulary.with_pieces(side, list(map(NewPiece, characters)))

    merges = []
    for piece in _merges(vocabulary.sides[side], sentences, room):
        if len(replaced) - old.size >= room:
            break
        merges.append(piece)
        replaced.setdefault(piece.text, [i for part in piece.parts for i in replaced[part]])
    vocabulary = vocabulary.with_pieces(side, merges)
    new = vocabulary.sides[side]
    origins = {i: replaced[new.piece(i)] for i in range(old.size, new.size)}

    # Two characters may have the same bytes in another order, and so the same mean.
    first = {tuple(sorted(own)): i for i, own in reversed(origins.items())}
    twins = sorted(i for i in origins.keys() - first.values() if new.piece(i) in characters)
    return vocabulary, [origins, Drawn(twins, _inner_pieces(old))] if twins else [origins]


def _merges(tokenizer: Tokenizer, sentences: Sequence[str], room: int) -> Iterator[NewPiece]:
    """Learns further BPE merges, treating each existing piece as one symbol."""

    def symbol(number: int) -> str:
        piece = tokenizer.piece(number)
        if not _LETTERS.fullmatch(piece):
            return " "
        return " " * piece.startswith(SPACE) + chr(_FIRST_SYMBOL + number)

    def text(symbols: str) -> str:
        return "".join(tokenizer.piece(ord(one) - _FIRST_SYMBOL) for one in symbols)

    symbols = list(map(symbol, range(tokenizer.size)))
    lines = ["".join(map(symbols.__getitem__, ids)) for ids in tokenizer.ragged(sentences)]
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(set().union(*lines)) + 2 * room,  # some will be pieces already
        min_frequency=2,
        max_token_length=_MOST_PARTS,
        show_progress=False,
    )
    learner.train_from_iterator(lines, trainer)
    for left, right in json.loads(learner.to_str())["model"]["merges"]:
        yield NewPiece(text(left + right), (text(left), text(right)))


def _lost_characters(vocabulary: Vocabulary, sides: Sequence[int], corpus: Corpus) -> list[str]:
    """The characters that become the unknown piece or nothing, in code point order."""
    tokenizer = vocabulary.sides[sides[0]]
    if len(tokenizer.byte_ids()) >= 256:  # bytes lose nothing, so the text need not be read
        return []
    # A vocabulary may replace some characters, but a joiner is kept only beside its letters.
    alone = sorted(corpus.characters(sides))
    plain = zip(vocabulary.normalized(alone), alone, strict=True)
    written = set("".join(new or old for new, old in plain))
    # Pieces are sought after the tokenizer's own cleaning, which may make three characters of ½.
    read: set[str] = set()
    for character in filter(_is_text, written):
        read.update(tokenizer.cleaned(character) or character)
    characters = sorted(filter(_is_text, read))
    # Doubled, as Marian finds a lone character in the list of the other side's pieces.
    found = tokenizer.ragged([2 * character for character in characters])
    unknown = set(tokenizer.byte_ids())
    return [
        character
        for character, ids in zip(characters, found, strict=True)
        if unknown.intersection(ids) or not tokenizer.decode(ids)
    ]


def _byte_characters(
    tokenizer: Tokenizer, sentences: Sequence[str]
) -> Iterator[tuple[str, list[int]]]:
    """The characters that are spelled in bytes, the most common first, with those bytes' ids."""
    counts = collections.Counter("".join(sentences))
    characters = [c for c, _ in counts.most_common() if not c.isspace()]
    byte_ids = set(tokenizer.byte_ids()) - set(tokenizer.textless())
    for character, ids in zip(characters, tokenizer.ragged(characters), strict=True):
        if own := [i for i in ids if i in byte_ids]:
            yield character, own


def _is_text(character: str) -> bool:
    is_space = character.isspace() or character == SPACE
    return not is_space and unicodedata.category(character) != "Cc"
