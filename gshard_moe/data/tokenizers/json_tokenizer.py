"""`tokenizer.json`, the format of the `tokenizers` library: using one, and adding to it."""

import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import tokenizers

from gshard_moe.data.tokenizers.protocol import MERGE_BONUS, SPACE, NewPiece, Ragged
from gshard_moe.errors import UserError

_PRIVATE, _PRIVATE_COUNT = 0x100000, 0xFFFE  # code points that no normalizer changes


class JsonTokenizer:
    def __init__(self, content: bytes) -> None:
        self.content = content
        self.digest = hashlib.sha256(content).hexdigest()
        try:
            whole = tokenizers.Tokenizer.from_buffer(content)
        except ValueError as error:
            raise UserError(f"tokenizer.json cannot be read: {error}.") from None
        self._tokens = {i: token for token, i in whole.get_vocab().items()}
        self.size = max(self._tokens) + 1
        self._special = {i for i, t in whole.get_added_tokens_decoder().items() if t.special}
        tree = json.loads(whole.to_str())
        model = tree["model"]
        self._unknown = model.get("unk_id", whole.token_to_id(model.get("unk_token") or ""))
        if model["type"] == "Unigram":  # which would find its special pieces in a user's text
            for i in self._special.intersection(range(len(model["vocab"]))):
                model["vocab"][i][0] += "\n"
        self._plain = tokenizers.Tokenizer.from_str(json.dumps(tree))
        self._plain.encode_special_tokens = True
        self._plain.no_padding()
        self._plain.no_truncation()
        self._whole = whole
        self._whole.no_padding()
        self._whole.no_truncation()

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.content,)  # so that a worker parses it once

    def ragged(self, sentences: Sequence[str]) -> Ragged:
        found = self._plain.encode_batch_fast(list(sentences), add_special_tokens=False)
        return Ragged.of([encoding.ids for encoding in found])

    def in_template(self, before: str, sentences: Sequence[str], after: str) -> Ragged:
        """Each sentence between two texts, which alone may spell special tokens."""

        def encoded(texts: list[str]) -> list[list[int]]:
            found = self._whole.encode_batch_fast(texts, add_special_tokens=False)
            return [encoding.ids for encoding in found]

        head, tail = encoded([before, after])
        found = encoded([before + sentence + after for sentence in sentences])
        for i, own in enumerate(encoded(list(sentences))):
            if self._special.intersection(own) - {self._unknown}:
                found[i] = [*head, *self.ragged([sentences[i]]).token_T, *tail]
        return Ragged.of(found)

    def start(self) -> int | None:
        """The id that its library puts before each text, if there is one."""
        encoding = self._whole.encode("a")
        return encoding.ids[0] if encoding.special_tokens_mask[:1] == [1] else None

    @functools.cached_property
    def line_breaks(self) -> list[int]:
        """The ids whose text ends with one."""
        texts = self._whole.decode_batch([[i] for i in range(self.size)])
        return [i for i, text in enumerate(texts) if "\n" in text[len(text.rstrip()) :]]

    def decode(self, ids: Sequence[int]) -> str:
        return self._whole.decode(list(ids)).strip()

    def piece(self, number: int) -> str:
        return self._tokens.get(number, f"<unused_{number}>")

    def cleaned(self, text: str) -> str:
        normalizer = self._whole.normalizer
        return (normalizer.normalize_str(text) if normalizer else text).strip(f" {SPACE}")

    def byte_ids(self) -> list[int]:
        ids = (self._whole.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
        return [i for i in (*ids, self._unknown) if i is not None]

    def textless(self) -> list[int]:
        return sorted(self._special)

    def appended(self, marks: Sequence[str], pieces: Sequence[NewPiece]) -> bytes:
        """The file with more special tokens and more pieces. All old ids stay."""
        tree = json.loads(self._whole.to_str())
        model = tree["model"]
        # The library numbers added tokens on from the model's, so those join the model first.
        tokens = [*map(self.piece, range(self.size)), *marks, *(piece.text for piece in pieces)]
        ids = {token: i for i, token in enumerate(dict.fromkeys(tokens))}
        if model["type"] == "BPE":
            model["vocab"] = ids
            model["merges"] += [piece.parts for piece in pieces if piece.parts]
        elif model["type"] == "Unigram":
            scores = dict.fromkeys(tokens[: self.size + len(marks)], 0.0) | dict(model["vocab"])
            lowest = min(scores.values())
            for text, parts in pieces:
                joined = sum(scores[part] for part in parts) + MERGE_BONUS
                scores.setdefault(text, joined if parts else lowest)
            model["vocab"] = list(scores.items())
        else:
            raise UserError(f"A tokenizer of the type {model['type']} cannot get new tokens.")
        if dropped := [piece.text for piece in pieces if not self.cleaned(piece.text)]:
            tree["normalizer"] = _sparing(tree["normalizer"], dropped)
        extended = tokenizers.Tokenizer.from_str(json.dumps(tree))
        extended.add_special_tokens(list(marks))
        return extended.to_str().encode()


def _sparing(normalizer: dict[str, Any], characters: Sequence[str]) -> dict[str, Any]:
    """Wraps a normalizer so that it keeps `characters`, such as Persian's joiner.

    They are swapped for private-use characters before it runs, and swapped back afterwards.
    """

    def replace(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    hidden = [chr(_PRIVATE + ord(character) % _PRIVATE_COUNT) for character in characters]
    steps = [*map(replace, characters, hidden), normalizer, *map(replace, hidden, characters)]
    return {"type": "Sequence", "normalizers": steps}


@functools.lru_cache(2)
def _shared(content: bytes) -> JsonTokenizer:
    return JsonTokenizer(content)
