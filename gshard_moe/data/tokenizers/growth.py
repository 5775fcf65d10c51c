"""New pieces for new text: the characters that a vocabulary lacks, and then more merges."""

import collections
import json
from collections.abc import Iterator, Sequence

import regex
import tokenizers

from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.tokenizers.protocol import SPACE, NewPiece, Tokenizer
from gshard_moe.data.tokenizers.vocabulary import Origins, Vocabulary, sample_text

_LETTERS = regex.compile(rf"{SPACE}?[\p{{L}}\p{{M}}]*")  # only these merge: no digits or signs
_FIRST_SYMBOL = 0x10000
_MOST_PARTS = 12


def grown(
    vocabulary: Vocabulary, corpus: Corpus, sizes: Sequence[int | None], sample: int
) -> tuple[Vocabulary, Origins]:
    """With up to `sizes` ids for the source and for the target, as `Vocabulary.sizes` has them."""
    vocabulary = vocabulary.sealed()
    origins: Origins = ({}, {})
    shares_table = vocabulary.sizes[1] is None
    if vocabulary.source is vocabulary.target:
        turns = [(0, 1) if corpus.translates else (1,)]
    else:
        turns = [(0,), (1,)]
    for sides in turns:
        side = sides[0]
        room = (sizes[0 if shares_table else side] or 0) - _tokenizer(vocabulary, side).size
        if shares_table and sides == (0,):  # the target's turn is yet to come
            room //= 2
        if room > 0:
            vocabulary, own = _grow(vocabulary, side, sample_text(corpus, sides, sample), room)
            for table in (0, 1) if shares_table else sides:
                origins[table].update(own)
    return vocabulary, origins


def _tokenizer(vocabulary: Vocabulary, side: int) -> Tokenizer:
    return vocabulary.target if side else vocabulary.source


def _grow(
    vocabulary: Vocabulary, side: int, sentences: Sequence[str], room: int
) -> tuple[Vocabulary, dict[int, list[int]]]:
    """Also returns, for each new id, the old ones that it replaces."""
    old = _tokenizer(vocabulary, side)
    replaced = {old.piece(i): [i] for i in range(old.size)}
    characters = dict(list(_lacking(old, sentences))[:room])
    replaced = characters | replaced
    vocabulary = vocabulary.with_pieces(side, list(map(NewPiece, characters)))

    merges = []
    for piece in _merges(_tokenizer(vocabulary, side), sentences, room):
        if len(replaced) - old.size >= room:
            break
        merges.append(piece)
        replaced.setdefault(piece.text, [i for part in piece.parts for i in replaced[part]])
    vocabulary = vocabulary.with_pieces(side, merges)
    new = _tokenizer(vocabulary, side)
    return vocabulary, {i: replaced[new.piece(i)] for i in range(old.size, new.size)}


def _lacking(tokenizer: Tokenizer, sentences: Sequence[str]) -> Iterator[tuple[str, list[int]]]:
    """The characters without a piece, the most common first, with the ids that stand in."""
    counts = collections.Counter("".join(sentences))
    characters = [c for c, _ in counts.most_common() if not c.isspace()]
    stand_ins = set(tokenizer.byte_ids())
    for character, ids in zip(characters, tokenizer.ragged(characters), strict=True):
        if own := [i for i in ids if i in stand_ins]:
            yield character, own


def _merges(tokenizer: Tokenizer, sentences: Sequence[str], room: int) -> Iterator[NewPiece]:
    """Goes on with BPE where the tokenizer stops: each of its pieces stands as one symbol."""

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
