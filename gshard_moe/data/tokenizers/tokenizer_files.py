"""The tokenizer that comes with a public model. Its files are kept as they are, and only read."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gshard_moe.data.tokenizers.json_tokenizer import JsonTokenizer
from gshard_moe.data.tokenizers.pieces import MappedPieces, Pieces
from gshard_moe.data.tokenizers.protocol import NewPiece
from gshard_moe.data.tokenizers.to_json import json_files
from gshard_moe.errors import UserError

_JSON, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_T5, _M2M = "spiece.model", "sentencepiece.bpe.model"
_MARIAN, _LISTS = ("source.spm", "target.spm"), ("vocab.json", "target_vocab.json")
_EXTRAS = ("special_tokens_map.json", "added_tokens.json")
CHAT_TEMPLATE, LLAMA_PIECES = "chat_template.jinja", "tokenizer.model"  # llama.cpp reads the latter
NAMES = (
    *(_JSON, _CONFIG, _T5, _M2M, *_MARIAN, *_LISTS, *_EXTRAS),
    *(CHAT_TEMPLATE, LLAMA_PIECES, "merges.txt"),
)

_SPECIAL = re.compile(r"</?s>|<pad>|<mask>|<extra_id_\d+>|>>\w+<<|__\w+__")
# M2M-100's files do not list its languages, whose ids follow those of `vocab.json`.
_M2M_LANGUAGES = {
    "m2m100": """
        af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu
        ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr
        ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr
        uk ur uz vi wo xh yi yo zh zu
    """,
    "wmt21": "en ha is ja cs ru zh de",
}

Side = JsonTokenizer | MappedPieces


class TokenizerFiles:
    """`source` and `target` are one object, except in Marian."""

    source: Side
    target: Side

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        self.config: dict[str, Any] = self._json(_CONFIG) if _CONFIG in files else {}
        self._is_marian = files.keys() >= {*_MARIAN, _LISTS[0]}
        if self._is_marian:
            self._class = "MarianTokenizer"
            self.source, self.target = (self._marian(side) for side in (0, 1))
        elif files.keys() >= {_M2M, _LISTS[0]}:
            self._class = "M2M100Tokenizer"
            languages = _M2M_LANGUAGES[self.config.get("language_codes", "m2m100")].split()
            tokens = self._listed(_LISTS[0]) + [f"__{code}__" for code in languages]
            self.source = self.target = self._mapped(_M2M, tokens)
        elif _JSON in files:
            self._class = "PreTrainedTokenizerFast"
            self.source = self.target = JsonTokenizer(files[_JSON])
        elif _T5 in files:
            self._class = "T5Tokenizer"
            pieces = Pieces(files[_T5], _T5)
            sentinels = [f"<extra_id_{i}>" for i in range(self.config.get("extra_ids", 100))]
            tokens = [*map(pieces.piece, range(pieces.size)), *reversed(sentinels)]
            self.source = self.target = self._mapped(_T5, list(dict.fromkeys(tokens)))
        else:
            raise UserError(
                f"The model has no tokenizer. It needs {_JSON}; or {_T5}; or {_LISTS[0]} with "
                f"{_M2M}, or with {' and '.join(_MARIAN)}."
            )

    def for_export(self) -> dict[str, bytes]:
        """The files, naming a tokenizer class so that `AutoTokenizer` needs no model config."""
        special = set(map(self.source.piece, self.source.textless()))
        usual = {"eos_token": "</s>", "pad_token": "<pad>"}
        config = {role: token for role, token in usual.items() if token in special}
        config["tokenizer_class"] = self._class
        return {**self.files, _CONFIG: _as_json(config | self.config)}

    def token(self, role: str) -> str | None:
        """The text of a special token, such as the `eos_token`."""
        older = self._json(_EXTRAS[0]) if _EXTRAS[0] in self.files else {}
        token = self.config.get(role) or older.get(role)
        return token.get("content") if isinstance(token, dict) else token

    def appended(
        self, side: int, marks: Sequence[str], pieces: Sequence[NewPiece]
    ) -> "TokenizerFiles":
        """Adds special tokens, and pieces for the source (0) or the target (1)."""
        own = (self.source, self.target)[side]
        if isinstance(own, JsonTokenizer):
            # Transformers would prefer the other files, which lack the new tokens.
            names = _CONFIG, CHAT_TEMPLATE, *_EXTRAS
            kept = {name: self.files[name] for name in names if name in self.files}
            if not all(own.cleaned(piece.text) for piece in pieces):
                # A family's own class would build the old normalizer anew, which drops these.
                kept[_CONFIG] = _as_json(self.config | {"tokenizer_class": self._class})
            return TokenizerFiles(kept | {_JSON: own.appended(marks, pieces)})
        if not self._is_marian:  # these files cannot hold more tokens, so convert to tokenizer.json
            end, pad = (own.tokens.index(token) for token in ("</s>", "<pad>"))
            files = json_files(own.pieces, own.tokens, own.textless(), end, pad)
            return TokenizerFiles(files).appended(side, marks, pieces)
        tokens = dict.fromkeys([*own.tokens, *marks, *(piece.text for piece in pieces)])
        ids = json.dumps({token: i for i, token in enumerate(tokens)}).encode()
        special = [*self._added_special(), *(m for m in marks if not _SPECIAL.fullmatch(m))]
        config = _as_json(self.config | {"additional_special_tokens": special})
        model = own.model_with(pieces)
        changed = {_MARIAN[side]: model, self._list_name(side): ids, _CONFIG: config}
        return TokenizerFiles({**self.files, **changed})

    def _marian(self, side: int) -> MappedPieces:
        return self._mapped(_MARIAN[side], self._listed(self._list_name(side)))

    def _list_name(self, side: int) -> str:
        return _LISTS[side if self.config.get("separate_vocabs") else 0]

    def _mapped(self, name: str, tokens: list[str]) -> MappedPieces:
        known = set(tokens)
        for token, number in sorted(self._added().items(), key=lambda item: item[1]):
            if token in known:
                continue
            is_special = _SPECIAL.fullmatch(token) or token in self._added_special()
            if number != len(tokens) or not is_special:
                raise UserError(
                    f"The tokenizer has the added token '{token}', which SentencePiece would not "
                    f"find in a text. Only a {_JSON} can have such tokens."
                )
            tokens = [*tokens, token]
        special = {*filter(_SPECIAL.fullmatch, tokens), *self._added_special()}
        return MappedPieces(Pieces(self.files[name], name), tokens, special)

    def _added(self) -> dict[str, int]:
        """The ids of the tokens that Transformers keeps outside the vocabulary."""
        older = self._json(_EXTRAS[1]) if _EXTRAS[1] in self.files else {}
        newer = self.config.get("added_tokens_decoder") or {}
        return older | {token["content"]: int(number) for number, token in newer.items()}

    def _added_special(self) -> list[str]:
        config = self.config
        listed = config.get("additional_special_tokens") or config.get("extra_special_tokens")
        return [token for token in listed or () if isinstance(token, str)]

    def _listed(self, name: str) -> list[str]:
        tokens = {i: token for token, i in self._json(name).items() if isinstance(i, int)}
        return [tokens.get(i, f"<unused_{i}>") for i in range(max(tokens, default=0) + 1)]

    def _json(self, name: str) -> dict[str, Any]:
        if name not in self.files:
            raise UserError(f"The tokenizer lacks {name}.")
        return json_object(self.files[name], name)


def _as_json(config: Mapping[str, Any]) -> bytes:
    return json.dumps(config, indent=2).encode()


def json_object(content: bytes, name: str) -> dict[str, Any]:
    try:
        found = json.loads(content)
    except ValueError as error:
        raise UserError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(found, dict):
        raise UserError(f"{name} does not hold a JSON object.")
    return found
