"""Small random models of each public family, made by Transformers, with real tokenizers."""

import io
import json
import runpy
from contextlib import chdir

import pytest
import sentencepiece

torch = pytest.importorskip("torch", reason="needs the peers extra")
transformers = pytest.importorskip("transformers", reason="needs the peers extra")

# Decoding that gives the model each line as it stands, as its own library does.
RAW = {"verbatim": True, "split_sentences": False, "keep_symbols": False}
ENGLISH = [
    "The house is small.",
    "Two dogs run across  a green field, and a boy follows them.",
    "It costs 12 euros!",
    "A woman sings. Ω",
]
GERMAN = [
    "Das Haus ist klein.",
    "Zwei Hunde laufen über eine grüne Wiese, und ein Junge folgt ihnen.",
    "Es kostet 12 Euro!",
    "Eine Frau singt.",
]
_TEXT = [*ENGLISH[:3], *GERMAN, "A woman sings.", "translate English to German: French Czech"]

_T5 = {"d_model": 24, "d_kv": 6, "d_ff": 40, "num_heads": 2, "num_layers": 3}
_T5 |= {"num_decoder_layers": 2, "decoder_start_token_id": 0, "vocab_size": 200}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
_FAIRSEQ = {"d_model": 24, "vocab_size": 320, "encoder_layers": 2, "decoder_layers": 3}
for _stack in "encoder", "decoder":
    _FAIRSEQ |= {f"{_stack}_ffn_dim": 40, f"{_stack}_attention_heads": 2}


def _pieces(path, text=_TEXT, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text),
        model_writer=model,
        vocab_size=90,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        **options,
    )
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(str(path))
    return [processor.id_to_piece(i) for i in range(len(processor))]


def _numbered(path, tokens):
    path.write_text(json.dumps({token: i for i, token in enumerate(dict.fromkeys(tokens))}))
    return str(path)


def t5_tokenizer(folder, as_json=True, **options):
    _pieces(folder / "spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1, **options)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer"}')
    if as_json:
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)


def _m2m_tokenizer(folder):
    pieces = _pieces(folder / "sentencepiece.bpe.model", model_type="bpe")
    vocab = _numbered(folder / "vocab.json", ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces)])
    transformers.M2M100Tokenizer(vocab, str(folder / "sentencepiece.bpe.model")).save_pretrained(
        folder
    )


def _nllb_tokenizer(folder):
    pieces = _pieces(folder / "made.model", model_type="bpe")[3:]
    vocab = {token: i for i, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", *pieces])}
    cuts = ((piece[:i], piece[i:]) for piece in pieces for i in range(1, len(piece)))
    merges = [cut for cut in cuts if set(cut) <= vocab.keys()]
    transformers.NllbTokenizer(vocab=vocab, merges=merges).save_pretrained(folder)


def _marian_tokenizer(folder, tags=(), separate=False):
    source = _pieces(folder / "source.spm", ENGLISH[:3] + _TEXT[7:])
    target = _pieces(folder / "target.spm", GERMAN)
    first = ["</s>", "<unk>", "<pad>"]
    vocab = _numbered(
        folder / "vocab.json", [*first, *tags, *source[3:], *target[3:] * (not separate)]
    )
    target_vocab = _numbered(folder / "target_vocab.json", first + target[3:]) if separate else None
    spm = (str(folder / f"{side}.spm") for side in ("source", "target"))
    languages = {"source_lang": "en", "target_lang": "gmw" if tags else "de"}
    tokenizer = transformers.MarianTokenizer(
        *spm, vocab, target_vocab, **languages, separate_vocabs=separate
    )
    tokenizer.save_pretrained(folder)


_MARIAN = _FAIRSEQ | {"pad_token_id": 2, "decoder_start_token_id": 2}
_SENTENCE = "translate English to German: "

# A name: the config, its tokenizer, and what Transformers' users write to get German from English.
MODELS = {
    "t5": (transformers.T5Config(**_T5), t5_tokenizer, _SENTENCE),
    "mt5": (transformers.MT5Config(**_T5), lambda f: t5_tokenizer(f, as_json=False), _SENTENCE),
    "madlad": (
        transformers.T5Config(**_T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False),
        lambda folder: t5_tokenizer(folder, user_defined_symbols=["<2de>", "<2fr>"]),
        "<2de> ",
    ),
    "switch": (
        transformers.SwitchTransformersConfig(
            **_T5, num_experts=4, num_sparse_encoder_layers=1, num_sparse_decoder_layers=1
        ),
        t5_tokenizer,
        _SENTENCE,
    ),
    "m2m100": (transformers.M2M100Config(**_FAIRSEQ), _m2m_tokenizer, ("en", "de")),
    "nllb": (
        transformers.M2M100Config(**_FAIRSEQ, activation_function="gelu"),
        _nllb_tokenizer,
        ("eng_Latn", "deu_Latn"),
    ),
    "nllb_moe": (
        transformers.NllbMoeConfig(
            **_FAIRSEQ, num_experts=4, encoder_sparse_step=2, decoder_sparse_step=2
        ),
        _nllb_tokenizer,
        ("eng_Latn", "deu_Latn"),
    ),
    "marian": (
        transformers.MarianConfig(**_MARIAN, activation_function="swish", scale_embedding=True),
        lambda folder: _marian_tokenizer(folder, [">>deu<<", ">>nld<<"]),
        ">>deu<< ",
    ),
    "marian_two_tables": (
        transformers.MarianConfig(**_MARIAN, share_encoder_decoder_embeddings=False),
        lambda folder: _marian_tokenizer(folder, separate=True),
        "",
    ),
}


def make(name, folder):
    """Every bias and norm gets random values too."""
    config, write_tokenizer, _ = MODELS[name]
    folder.mkdir(parents=True)
    write_tokenizer(folder)
    if name.startswith("marian"):  # or it would write only ids that have no text
        lists = sorted(folder.glob("*vocab.json"), reverse=True)
        sizes = [len(json.loads(path.read_text())) for path in lists]
        config.vocab_size, config.decoder_vocab_size = sizes[0], sizes[-1]
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if name in ("mt5", "madlad"):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if "embed_positions" not in key:
                weight.normal_(float("norm.weight" in key), 0.3)
            if key.endswith(".q.weight"):  # as in T5, or float32 would not fix the gradients
                weight /= config.d_kv**0.5
        if name in ("t5", "switch"):  # or with tied tables, they would only repeat their input
            model.shared.weight *= 0.2
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_(0, 0.3)
    model.save_pretrained(folder)
    return folder


def load(folder):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    return transformers.AutoTokenizer.from_pretrained(folder), model


def encoded(name, tokenizer, source, target=""):
    """`input_ids` and `labels`, as Transformers' users make them."""
    asking = MODELS[name][2]
    if isinstance(asking, tuple):
        tokenizer.src_lang, tokenizer.tgt_lang = asking
        asking = ""
    found = tokenizer(asking + source, text_target=target, return_tensors="pt")
    return {key: found[key] for key in ("input_ids", "labels")}


def greedy(name, tokenizer, model, source, length):
    inputs = encoded(name, tokenizer, source)
    forced = {}
    if isinstance(MODELS[name][2], tuple):
        forced, length = {"forced_bos_token_id": int(inputs["labels"][0, 0])}, length + 1
    options = {"max_new_tokens": length, "num_beams": 1, "forced_eos_token_id": None}
    [ids] = model.generate(inputs["input_ids"], **options, **forced)
    ids = [i for i in ids.tolist() if i < len(tokenizer)]  # a random model writes others too
    return tokenizer.decode(ids, skip_special_tokens=True)


def repaired_experts(self, x_NM, _, weight_NE):
    """Transformers' NLLB-MoE reads a one-hot mask as the numbers of experts."""
    outputs = (self[f"expert_{e}"](x_NM) * weight_NE[:, [e]] for e in range(self.num_experts))
    return sum(outputs) * (1 - self.moe_token_dropout)


def readme_program(folder):
    """The names that the program in an export's README defines."""
    program = (folder / "README.md").read_text("utf-8").split("```python\n")[1].split("```")[0]
    (path := folder.with_suffix(".py")).write_text(program, "utf-8")
    with chdir(folder):
        return runpy.run_path(str(path))
