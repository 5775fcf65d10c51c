"""The characters of a text for which a tokenizer has no piece."""

import collections
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from gshard_moe.data.tokenizers.json_tokenizer import JsonTokenizer
from gshard_moe.data.tokenizers.mapped_pieces import MappedPieces
from gshard_moe.data.tokenizers.pieces import Pieces
from gshard_moe.data.tokenizers.protocol import SPACE, Tokenizer


def lost_characters(tokenizer: Tokenizer, blocks: Iterable[Sequence[str]]) -> list[str]:
    """Those that become the unknown piece or nothing, in the order of their code points."""
    if len(tokenizer.byte_ids()) >= 256:  # bytes lose nothing, so the text need not be read
        return []
    written: set[str] = set()
    for block in blocks:
        written.update("".join(block))
    # Pieces are sought after the tokenizer's own cleaning, which may make three characters of ½.
    read = {one for c in filter(_is_text, written) for one in _cleaned(tokenizer, c) or c}
    characters = sorted(filter(_is_text, read))
    # Doubled, as Marian finds a lone character in the list of the other side's pieces.
    found = tokenizer.ragged([2 * character for character in characters])
    unknown = set(tokenizer.byte_ids())
    return [
        character
        for character, ids in zip(characters, found, strict=True)
        if unknown.intersection(ids) or not tokenizer.decode(ids)
    ]


def byte_characters(
    tokenizer: Tokenizer, sentences: Sequence[str]
) -> Iterator[tuple[str, list[int]]]:
    """Those that are spelled in bytes, the most common first, with the ids of their bytes."""
    counts = collections.Counter("".join(sentences))
    characters = [c for c, _ in counts.most_common() if not c.isspace()]
    byte_ids = set(tokenizer.byte_ids()) - set(tokenizer.textless())
    for character, ids in zip(characters, tokenizer.ragged(characters), strict=True):
        if own := [i for i in ids if i in byte_ids]:
            yield character, own


def _is_text(character: str) -> bool:
    is_space = character.isspace() or character == SPACE
    return not is_space and unicodedata.category(character) != "Cc"


def _cleaned(tokenizer: Tokenizer, text: str) -> str:
    assert isinstance(tokenizer, JsonTokenizer | MappedPieces | Pieces)
    if isinstance(tokenizer, JsonTokenizer):
        return tokenizer.cleaned(text)
    pieces = tokenizer.pieces if isinstance(tokenizer, MappedPieces) else tokenizer
    return "".join(pieces.spell([text])[0]).strip(SPACE)
