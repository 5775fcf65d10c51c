"""SentencePiece models: training one, and turning text into its ids and back."""

import collections
import functools
import hashlib
import io
from collections.abc import Sequence
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from gshard_moe.errors import UserError

_MANY = 2000  # sentences
_SPACE = "\u2581"  # as SentencePiece writes it
_RESERVED = 256 + 2  # the bytes, the unknown piece and the word boundary


def train_pieces(sentences: Sequence[str], size: int) -> bytes:
    """A BPE model of at most `size` pieces that can spell any text, unnormalised."""
    if size <= _RESERVED + 1:
        raise UserError("data.vocab.size leaves no room beside the bytes and tags; raise it.")
    counts = collections.Counter("".join(sentences))
    # SentencePiece aborts unless every character gets a piece. So it sees only those that fit
    # in half of the room, and the others become bytes.
    kept = {character for character, _ in counts.most_common((size - _RESERVED) // 2 + 1)}
    if rare := {ord(character): " " for character in counts.keys() - kept}:
        sentences = [sentence.translate(rare) for sentence in sentences]
    if not any(sentence.strip() for sentence in sentences):
        raise UserError("data.train holds only empty lines.")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(sentence[:4000] for sentence in sentences),
        model_writer=model,
        model_type="bpe",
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

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        if len(sentences) < _MANY or not self._word_by_word or _SPACE in "".join(sentences):
            return self._processor.encode(list(sentences))
        # Words repeat, and looking one up is several times quicker than encoding it.
        words = list(set(" ".join(sentences).split(" ")))
        ids = dict(zip(words, self._processor.encode(words), strict=True))
        return [[i for word in sentence.split(" ") for i in ids[word]] for sentence in sentences]

    @functools.cached_property
    def _word_by_word(self) -> bool:
        """Whether a word gets the same pieces wherever it stands, as in the models we train."""
        messages: Any = sentencepiece_model_pb2  # its classes are made at run time
        model = messages.ModelProto.FromString(self.model)
        trainer, normalizer = model.trainer_spec, model.normalizer_spec
        return (
            trainer.model_type == trainer.BPE
            and not (trainer.treat_whitespace_as_suffix or normalizer.precompiled_charsmap)
            and trainer.byte_fallback
            and normalizer.add_dummy_prefix
            and normalizer.remove_extra_whitespaces
            and not any(_SPACE in piece.piece[1:] or " " in piece.piece for piece in model.pieces)
        )

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode(list(ids))

    def byte_ids(self) -> list[int]:
        ids = (self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in range(256))
        return [i for i in ids if self._processor.is_byte(i)]

    def textless(self) -> list[int]:
        """The ids that stand for no text."""
        processor = self._processor
        return [i for i in range(self.size) if processor.is_control(i) or processor.is_unknown(i)]
