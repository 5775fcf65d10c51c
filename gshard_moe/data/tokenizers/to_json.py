"""Converting a SentencePiece model to a `tokenizer.json` that `AutoTokenizer` can load."""

import json
from collections.abc import Mapping, Sequence

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from gshard_moe.data.tokenizers.pieces import Pieces
from gshard_moe.data.tokenizers.protocol import SPACE
from gshard_moe.errors import UserError

_NEVER = -1e4  # the score of a token that SentencePiece would not write


def json_files(
    pieces: Pieces,
    tokens: Sequence[str],
    special: Sequence[int],
    end: int,
    pad: int,
    adds_end: bool = True,
) -> dict[str, bytes]:
    """`tokens` are in the order of their ids, which need not be the model's own."""
    proto = pieces.proto()
    unknown = pieces.piece(pieces.unknown)
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    ids = {token: i for i, token in enumerate(tokens)}
    trainer, rules = proto.trainer_spec, proto.normalizer_spec
    model: models.Model
    if trainer.model_type == trainer.BPE:
        merges = _merges({piece: score for piece, score in scores.items() if piece in ids})
        options = {"fuse_unk": True, "byte_fallback": trainer.byte_fallback}
        model = models.BPE(ids, merges, unk_token=unknown, **options)
    elif trainer.model_type == trainer.UNIGRAM:
        scores |= {piece.piece: 0.0 for piece in proto.pieces if piece.type == piece.USER_DEFINED}
        scored = [(token, scores.get(token, _NEVER)) for token in tokens]
        model = models.Unigram(scored, ids[unknown], trainer.byte_fallback)
    else:
        raise UserError("Only a BPE or unigram SentencePiece model can become a tokenizer.json.")

    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"^ +| +$|(?<= ) +"), ""))
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(steps)
    scheme = "always" if rules.add_dummy_prefix else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme)
    joining = decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*joining, decoders.Strip(" ", left=1)])
    if adds_end:
        mark = {"id": "end", "ids": [end], "tokens": [tokens[end]]}
        tokenizer.post_processor = processors.TemplateProcessing(["$A", "end"], None, [mark])
    tokenizer.add_special_tokens([tokens[i] for i in special])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "eos_token": tokens[end],
        "pad_token": tokens[pad],
        "unk_token": unknown,
    }
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config, indent=2).encode(),
    }


def _merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """The BPE merges of a SentencePiece model: any two pieces that make a third, best first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
