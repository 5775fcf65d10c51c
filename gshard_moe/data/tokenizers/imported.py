"""The vocabulary of a public model: its own tokenizer, ids and way to ask for a language."""

import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gshard_moe.config import Direction
from gshard_moe.config.data import PLAIN_PROMPT
from gshard_moe.data.corpus.mixture import Mixture
from gshard_moe.data.languages import closest
from gshard_moe.data.tokenizers.json_tokenizer import JsonTokenizer
from gshard_moe.data.tokenizers.prompts import Prompts, around_source
from gshard_moe.data.tokenizers.protocol import NewPiece, Ragged
from gshard_moe.data.tokenizers.tokenizer_files import NAMES, TokenizerFiles
from gshard_moe.data.tokenizers.vocabulary import INDEX, Frame, Origins, Vocabulary, tag_mark
from gshard_moe.errors import UserError
from gshard_moe.storage.cache import json_digest
from gshard_moe.text.normalization import with_plain_punctuation

FOLDER = "imported_tokenizer"


class Ids(NamedTuple):
    """What the model's config says of its vocabulary."""

    rows: int  # of the source's table, which may have more than the tokenizer has ids
    target_rows: int | None  # if the target has a table of its own
    start: int
    end: int
    pad: int
    banned: Sequence[int] = ()  # which the model must not write
    other_ends: Sequence[int] = ()  # with which an LLM may also end
    starts_text: bool = True  # an LLM such as Qwen3 reads no `start` before a text


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImportedVocabulary(Vocabulary):
    tokenizer: TokenizerFiles
    prompts: Prompts
    ids: Ids

    @classmethod
    def of(
        cls,
        tokenizer: TokenizerFiles,
        prompts: Prompts,
        ids: Ids,
        tags: Sequence[str] = (),
        normalizes: bool = True,
        prompt: str | None = None,
    ) -> Self:
        """Builds one. The embedding tables get rows for any ids that the tokenizer has gained."""
        source, target = tokenizer.source, tokenizer.target
        ids = ids._replace(
            rows=max(ids.rows, source.size, 0 if ids.target_rows else target.size),
            target_rows=ids.target_rows and max(ids.target_rows, target.size),
        )
        return cls(
            source,
            target,
            tuple(prompts.targets),
            tuple(tags),
            normalizes=normalizes,
            prompt=prompt,
            tokenizer=tokenizer,
            prompts=prompts,
            ids=ids,
        )

    @classmethod
    def from_index(
        cls, index: Mapping[str, Any], read: Callable[[str], bytes], folder: object
    ) -> Self:
        files = {name: read(f"{FOLDER}/{name}") for name in NAMES if name in index["tokenizer"]}
        prompts, ids = Prompts(**index["prompts"]), Ids(**index["ids"])
        rest = index["tags"], index["normalizes"], index.get("prompt")
        return cls.of(TokenizerFiles(files), prompts, ids, *rest)

    def files(self) -> dict[str, bytes]:
        files = {f"{FOLDER}/{name}": content for name, content in self.tokenizer.files.items()}
        index = self._index | {"normalizes": self.normalizes, "prompt": self.prompt}
        return {**files, INDEX: json.dumps(index, indent=2).encode()}

    @property
    def _index(self) -> dict[str, Any]:
        ids = self.ids._asdict()
        if not self._is_llm:  # which keeps the digests that checkpoints have stored
            del ids["other_ends"], ids["starts_text"]
        return {
            "tokenizer": sorted(self.tokenizer.files),
            "ids": ids,
            "prompts": dataclasses.asdict(self.prompts),
            "tags": self.tags,
        }

    @functools.cached_property
    def digest(self) -> str:
        return json_digest([self.source.digest, self.target.digest, self._index])

    @property
    def sizes(self) -> tuple[int, int | None]:
        return self.ids.rows, self.ids.target_rows

    @property
    def ends(self) -> tuple[int, int]:
        return self.ids.end, self.ids.end

    @property
    def names_source(self) -> bool:
        return super().names_source if self._is_llm else self.prompts.style != "tag"

    @property
    def _is_llm(self) -> bool:
        return self.prompts.style == "template"

    @property
    def reads_bytes(self) -> bool:
        return True

    def normalized(self, texts: Sequence[str]) -> list[str]:
        """Also makes punctuation plain for NLLB, whose vocabulary has only Moses's marks."""
        texts = super().normalized(texts)
        is_nllb = self.prompts.style == "forced" and self.prompts.pattern == "{}"
        return list(map(with_plain_punctuation, texts)) if is_nllb and self.normalizes else texts

    def start(self, language: str) -> int:
        if self.prompts.tag_starts:
            return self._source_ids[self.prompts.token(self.prompts.target_code(language))]
        return self.ids.start

    def target_prefix(self, language: str) -> list[int]:
        token = self.prompts.forced_token(language)
        return [self._source_ids[token]] if token else []

    def source_prefix(self, direction: Direction, tag: str | None = None) -> list[int]:
        prefix = self.prompts.source_prefix(direction)
        if self._source_ids.get(prefix) in self.source.textless():
            ids = [self._source_ids[prefix]]
        else:  # a sentence, or a tag of MADLAD-400, which follows a space like any other word
            [ids] = self.source.ragged([prefix.strip()])
        return [*ids, *self._tag_ids(tag)]

    def text_start(self, language: str) -> list[int]:
        return [self.start(language)] if self.ids.starts_text or self.prompts.tag_starts else []

    def frame(self, direction: Direction, tag: str | None = None) -> Frame:
        """A chat's template spells out every token."""
        if self.prompts.tag_starts:
            return super().frame(direction, tag)
        before, after = around_source(self._template, direction)
        has_start = self._is_chat or before.startswith(self.source.piece(self.ids.start))
        prefix = [] if has_start else self.text_start(direction.target)
        if self.prompt == PLAIN_PROMPT:  # so that no prompt is a single token
            prefix = [self.ids.start]
        return Frame(prefix, before, after, self._tag_ids(tag))

    @property
    def _template(self) -> str:
        """The prompt, in which a line break closes the source if nothing else does."""
        prompt = "" if self.prompts.tag_starts else self.prompt or ""
        return prompt.rstrip(" ") + "\n" if prompt.rstrip(" ").endswith(PLAIN_PROMPT) else prompt

    def _in_prompt(self, before: str, texts: Sequence[str], after: str) -> Ragged:
        assert isinstance(self.source, JsonTokenizer)
        return self.source.in_template(before, texts, after)

    def _tag_ids(self, tag: str | None) -> list[int]:
        return [] if tag is None else [self._source_ids[self._tag_mark(tag)]]

    @property
    def _is_chat(self) -> bool:
        """A chat closes each turn with the end mark."""
        return self.source.piece(self.ids.end) in (self.prompt or "")

    def target_ids(self, texts: Sequence[str]) -> Ragged:
        """As they follow the prompt: with a space after `English:`, and none on a new line."""
        if not self._template:
            return self.target.ragged(texts)
        [[first, *_], line_feed] = self.target.ragged(["a", "\n"])
        adds_space = self.target.piece(first) != "a"
        if self._template.endswith("\n") and adds_space:
            lines = self.target.ragged([f"\n{text}" for text in texts])
            return Ragged.of([ids[len(line_feed) :] for ids in lines])
        if self._template.endswith((":", " ")) and not adds_space:
            texts = [f" {text}" for text in texts]
        return self.target.ragged(texts)

    def closing(self, ends_at_line: bool) -> list[int]:
        """Outside a chat, an LLM would go on after the line."""
        if self._is_llm and ends_at_line and not self._is_chat:
            assert isinstance(self.target, JsonTokenizer)
            return [*self.ids.other_ends, *self.target.line_breaks]
        return list(self.ids.other_ends)

    def choose_language(self, language: str | None, argument: str) -> str:
        targets = self.prompts.targets
        if language is not None:
            self.prompts.target_code(language)
            return language
        is_told = "{target_lang}" in (self.prompt or "") or self.prompts.style == "sentence"
        if len(targets) == 1 or not (targets or is_told):
            return min(targets, default="")
        raise UserError(f"This model writes several languages, so give a {argument}, such as de.")

    def choose_source(self, language: str | None, trained: Collection[str]) -> str:
        if language is not None:
            self.prompts.source_code(language)
            return language
        for known in self.prompts.sources, trained:
            if len(known) == 1:
                return min(known)
        if self.names_source:
            raise UserError("This model must be told the source's language, so give a source_lang.")
        return ""

    def is_zero_shot(self, direction: Direction, trained: Collection[Direction]) -> bool:
        """False if the model lists only languages, since it may know any pair of them."""
        prompts = self.prompts
        if not (direction.source and prompts.directions()):
            return False

        def codes(direction: Direction) -> tuple[str, str]:
            return prompts.source_code(direction.source), prompts.target_code(direction.target)

        return codes(direction) not in map(codes, [*prompts.directions(), *trained])

    def piece(self, number: int, side: str) -> str:
        pieces = self.source if side == "source" else self.target
        return pieces.piece(int(number)) if number < pieces.size else f"<unused_{number}>"

    def writable(self) -> np.ndarray:
        """Bans only what Transformers bans, so that both write the same text."""
        allowed_V = np.ones(self.ids.target_rows or self.ids.rows, bool)
        allowed_V[list(self.ids.banned)] = False
        return allowed_V

    def extended(self, corpus: Mixture[Any]) -> tuple[Self, Origins]:
        prompts = self.prompts.extended(corpus.sizes)
        tags = tuple(dict.fromkeys([*self.tags, *corpus.tags]))
        tokens = [*prompts.tokens(), *map(tag_mark, tags)]
        new = [token for token in tokens if token not in self._source_ids]
        tokenizer = self.tokenizer.appended(0, new, []) if new else self.tokenizer
        data = corpus.config
        wider = self.of(tokenizer, prompts, self.ids, tags, data.normalize, data.prompt)
        origins = {wider._source_ids[token]: self._relatives(corpus) for token in new}
        is_source_only = self.ids.target_rows and self.source is not self.target
        return wider, (origins, {} if is_source_only else origins)

    def with_pieces(self, side: int, pieces: Sequence[NewPiece]) -> Self:
        tokenizer = self.tokenizer.appended(side, [], pieces)
        return self.of(tokenizer, self.prompts, self.ids, self.tags, self.normalizes, self.prompt)

    def sealed(self) -> Self:
        return self

    def _relatives(self, corpus: Mixture[Any]) -> list[int]:
        """The ids that a new language token starts from: the corpus's other targets, or all."""
        tokens = self.prompts.tokens()
        codes = (closest(d.target, self.prompts.targets) for d in corpus.sizes)
        near = {self.prompts.token(code) for code in codes if code}.intersection(tokens)
        return sorted(self._source_ids[token] for token in near or tokens) or [self.ids.end]

    @functools.cached_property
    def _source_ids(self) -> dict[str, int]:
        return {self.source.piece(i): i for i in range(self.source.size)}


def read_vocabulary(read: Callable[[str], bytes], folder: object) -> Vocabulary:
    """Loads what `Vocabulary.files` stored, imported or ours. `read` gives a file by name."""
    index = json.loads(read(INDEX))
    kind = ImportedVocabulary if "prompts" in index else Vocabulary
    return kind.from_index(index, read, folder)


def as_json(vocabulary: Vocabulary) -> dict[str, str]:
    """A form in which to send it to another process."""
    return {name: content.hex() for name, content in vocabulary.files().items()}


def from_json(files: Mapping[str, str]) -> Vocabulary:
    return read_vocabulary(lambda name: bytes.fromhex(files[name]), "another process")
