"""SentencePiece models: training one, and turning text into its ids and back."""

import collections
import functools
import hashlib
import io
import sys
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from gshard_moe.data.tokenizers.protocol import MERGE_BONUS, SPACE, NewPiece, Ragged
from gshard_moe.data.tokenizers.word_memo import WordMemo
from gshard_moe.errors import UserError
from gshard_moe.storage.cache import json_digest

_MANY = 2000  # sentences, from which on it pays to encode word by word
_RESERVED = 256 + 2  # the bytes, the unknown piece and the word boundary

UNKNOWN = "<unk>"


def train_pieces(sentences: Sequence[str], size: int, algorithm: str = "bpe") -> bytes:
    """Trains a model of at most `size` pieces, with byte fallback and no normalisation."""
    if size <= _RESERVED + 1:
        raise UserError("data.vocab.size leaves no room beside the bytes and tags; raise it.")
    # SentencePiece aborts unless every character gets a piece. So it sees only those that fit
    # in half of the room, and the others become bytes.
    if rare := dict.fromkeys(_rare_characters(sentences, _character_room(size)), " "):
        sentences = [sentence.translate(rare) for sentence in sentences]
    if not any(sentence.strip() for sentence in sentences):
        raise UserError("data.train holds only empty lines.")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(sentence[:4000] for sentence in sentences),
        model_writer=model,
        model_type=algorithm,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",  # NFKC would turn Chinese punctuation into ASCII
        max_sentence_length=16_000,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return model.getvalue()


def _character_room(size: int) -> int:
    return (size - _RESERVED) // 2 + 1


class Pieces:
    def __init__(self, model: bytes, origin: object = "The vocabulary") -> None:
        self.model = model
        self.digest = hashlib.sha256(model).hexdigest()
        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self._processor.load_from_serialized_proto(model)
        except (RuntimeError, ValueError):
            raise UserError(f"{origin} is not a SentencePiece model.") from None
        self.size: int = self._processor.vocab_size()
        self.unknown: int = self._processor.unk_id()

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        return list(self.ragged(sentences))

    def ragged(self, sentences: Sequence[str]) -> Ragged:
        if len(sentences) == 1:  # for a list, SentencePiece would start threads
            return Ragged.of([self._processor.encode(sentences[0])])
        if len(sentences) >= _MANY and self._word_by_word:
            text = "\n".join([*sentences, ""])
            if SPACE not in text and text.count("\n") == len(sentences):
                return self._memo.ragged(text.encode())
        return Ragged.of(self._processor.encode(list(sentences)))

    @functools.cached_property
    def _memo(self) -> WordMemo:
        return WordMemo(functools.partial(self._processor.encode, num_threads=1))

    @functools.cached_property
    def _word_by_word(self) -> bool:
        """Whether a word gets the same pieces wherever it stands, as in the models we train."""
        model = self.proto()
        trainer, normalizer = model.trainer_spec, model.normalizer_spec
        return (
            trainer.model_type == trainer.BPE
            and not (trainer.treat_whitespace_as_suffix or normalizer.precompiled_charsmap)
            and trainer.byte_fallback
            and normalizer.add_dummy_prefix
            and normalizer.remove_extra_whitespaces
            and not any(SPACE in piece.piece[1:] or " " in piece.piece for piece in model.pieces)
        )

    def has_every_character(self) -> bool:
        """Whether all the characters of the text that it was trained on got a piece."""
        model = self.proto()
        characters = sum(len(piece.piece) == 1 for piece in model.pieces)
        covers_all = model.trainer_spec.character_coverage == 1
        return covers_all and characters < _character_room(self.size)

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode(list(ids))

    def spell(self, sentences: Sequence[str]) -> list[list[str]]:
        """The pieces as strings. An unknown character stays itself, and does not become <unk>."""
        return self._processor.encode(list(sentences), out_type=str)

    def cleaned(self, text: str) -> str:
        return "".join(self.spell([text])[0]).strip(SPACE)

    def join(self, pieces: Sequence[str]) -> str:
        return self._processor.decode_pieces(list(pieces)) if pieces else ""

    def piece(self, number: int) -> str:
        return self._processor.id_to_piece(number)

    def byte_ids(self) -> list[int]:
        ids = (self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in range(256))
        return [i for i in ids if self._processor.is_byte(i)] or [self.unknown]

    def textless(self) -> list[int]:
        return self._textless

    @functools.cached_property
    def _textless(self) -> list[int]:
        processor = self._processor
        return [i for i in range(self.size) if processor.is_control(i) or processor.is_unknown(i)]

    def proto(self) -> Any:
        messages: Any = sentencepiece_model_pb2  # its classes are made at run time
        return messages.ModelProto.FromString(self.model)

    def appended(self, marks: Sequence[str], pieces: Sequence[NewPiece]) -> "Pieces":
        """A model with `marks` as control pieces, followed by those `pieces` that it lacks."""
        model = self.proto()
        scores = {piece.piece: piece.score for piece in model.pieces}
        lowest = min(scores.values())
        for mark in marks:
            while mark in scores:
                mark += "'"
            model.pieces.add(piece=mark, type=model.SentencePiece.CONTROL)
        for rank, (text, parts) in enumerate(pieces, 1):
            if text not in scores:
                scores[text] = lowest - rank  # BPE merges in this order, after all the old merges
                if model.trainer_spec.model_type == model.trainer_spec.UNIGRAM:
                    joined = sum(scores.get(part, lowest) for part in parts) + MERGE_BONUS
                    scores[text] = joined if parts else lowest
                model.pieces.add(piece=text, score=scores[text])
        return Pieces(model.SerializeToString())


def _rare_characters(sentences: Sequence[str], room: int) -> list[int]:
    """The code points of all but the `room` most common."""
    is_used = np.zeros(sys.maxunicode + 1, bool)
    for start in range(0, len(sentences), _MANY):
        text = "".join(sentences[start : start + _MANY])
        is_used[np.frombuffer(text.encode("utf-32-le"), np.uint32)] = True
    if is_used.sum() <= room:  # as is usual, and then the slow counting is not needed
        return []
    counts = collections.Counter("".join(sentences))
    return [ord(character) for character, _ in counts.most_common()[room:]]


class MappedPieces:
    """A SentencePiece model whose pieces get their ids from a list, as in Marian and M2M-100."""

    def __init__(self, pieces: Pieces, tokens: Sequence[str], special: Collection[str]) -> None:
        """`tokens` are in the order of their ids."""
        self.pieces, self.tokens, self.size = pieces, tokens, len(tokens)
        self.digest = json_digest([pieces.digest, tokens])
        ids = {token: i for i, token in enumerate(tokens)}
        if UNKNOWN not in ids:
            raise UserError(f"The tokenizer's vocabulary lacks {UNKNOWN}.")
        self._unknown = ids[UNKNOWN]
        self._special = {ids[token] for token in (UNKNOWN, *special) if token in ids}
        ordinary = {token: i for token, i in ids.items() if i not in self._special}
        own = map(pieces.piece, range(pieces.size))
        self._id_P = np.array([ordinary.get(piece, self._unknown) for piece in own], np.int32)
        self._ordinary = ordinary

    def ragged(self, sentences: Sequence[str]) -> Ragged:
        found = self.pieces.ragged(sentences)
        if self.pieces.unknown in found.token_T:  # the list may know what the model does not
            spelled = self.pieces.spell(sentences)
            return Ragged.of([[self._ordinary.get(p, self._unknown) for p in s] for s in spelled])
        return Ragged(self._id_P[found.token_T], found.length_N)

    def decode(self, ids: Sequence[int]) -> str:
        pieces = [self.tokens[i] for i in ids if i < self.size and i not in self._special]
        return self.pieces.join(pieces).replace(SPACE, " ").strip()

    def piece(self, number: int) -> str:
        return self.tokens[number]

    def byte_ids(self) -> list[int]:
        return sorted({self._unknown, *self._id_P[self.pieces.byte_ids()].tolist()})

    def textless(self) -> list[int]:
        return sorted(self._special)

    def cleaned(self, text: str) -> str:
        return self.pieces.cleaned(text)

    def model_with(self, pieces: Sequence[NewPiece]) -> bytes:
        """The SentencePiece model with more pieces. The caller must add them to the list too."""
        if not pieces:
            return self.pieces.model
        model, new = self.pieces.appended([], pieces).proto(), {piece.text for piece in pieces}
        for entry in model.pieces:
            text, is_listed = entry.piece, entry.piece in self._ordinary
            if text in new:
                is_dropped = not self.cleaned(text)
                # The normalizer spares a piece that the user has defined.
                entry.type = entry.USER_DEFINED if is_dropped else entry.NORMAL
            elif entry.type == entry.NORMAL and len(text) > 1 and not is_listed:
                entry.type = entry.UNUSED  # or it would hide its characters in the unknown piece
        return model.SerializeToString()
