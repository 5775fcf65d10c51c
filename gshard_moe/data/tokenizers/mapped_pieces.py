"""A SentencePiece model whose pieces get their ids from a list, as in Marian and M2M-100."""

import hashlib
import json
from collections.abc import Collection, Sequence

import numpy as np

from gshard_moe.data.tokenizers.pieces import Pieces
from gshard_moe.data.tokenizers.protocol import SPACE, NewPiece
from gshard_moe.data.tokenizers.ragged import Ragged
from gshard_moe.errors import UserError

UNKNOWN = "<unk>"


class MappedPieces:
    def __init__(self, pieces: Pieces, tokens: Sequence[str], special: Collection[str]) -> None:
        """`tokens` are in the order of their ids."""
        self.pieces, self.tokens, self.size = pieces, tokens, len(tokens)
        self.digest = hashlib.sha256(json.dumps([pieces.digest, tokens]).encode()).hexdigest()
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

    def model_with(self, pieces: Sequence[NewPiece]) -> bytes:
        """The SentencePiece model with more pieces, which the list must get too."""
        if not pieces:
            return self.pieces.model
        model, new = self.pieces.appended([], pieces).proto(), {piece.text for piece in pieces}
        for entry in model.pieces:
            text, is_listed = entry.piece, entry.piece in self._ordinary
            if text in new:
                is_dropped = not "".join(self.pieces.spell([text])[0]).strip(SPACE)
                # The normalizer spares a piece that the user has defined.
                entry.type = entry.USER_DEFINED if is_dropped else entry.NORMAL
            elif entry.type == entry.NORMAL and len(text) > 1 and not is_listed:
                entry.type = entry.UNUSED  # or it would hide its characters in the unknown piece
        return model.SerializeToString()
