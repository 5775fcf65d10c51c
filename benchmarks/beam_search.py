"""Beam search of width 4 against CTranslate2. Each ratio is its time over ours."""

import io
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import ctranslate2
import jax
import numpy as np
import sentencepiece
from flax import nnx

import ctranslate2_peer
import gshard_moe
import timing
from gshard_moe.config import Config, Direction
from gshard_moe.data.tokenizers.pieces import Pieces
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.decoding.engine import Engine
from gshard_moe.decoding.slots import Request
from gshard_moe.layers.noise import hash_key
from gshard_moe.layers.weights import split_weights
from gshard_moe.models import VocabSizes, build_model
from gshard_moe.sharding import make_mesh
from real_text import RAW
from shapes import EMBEDDING_SIZE, shape

SENTENCES, LENGTH, BEAMS = 64, 32, 4
# The shape, and the precisions of which each side takes its fastest.
RANDOM = {
    "small_vs_ct2": ("small", ["float32"], "float32"),
    "medium_vs_ct2": ("medium", ["float32"], "float32"),
    "best_vs_ct2_int8": ("medium", ["float32", "bfloat16", "int8"], "int8"),
}
REAL, REAL_MODEL, REAL_SENTENCES = "real_vs_ct2", "google-t5/t5-small", 1000
WMT22 = "wmt22/generaltest2022.de-en.ref.A.en"


def random_model(config: Config) -> gshard_moe.TrainedModel:
    size = config.data.vocab.size
    words, stored = (f"w{i}" for i in range(size)), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=words, model_writer=stored, model_type="word", vocab_size=size - 2,
        minloglevel=2,
    )  # fmt: skip
    pieces = Pieces(stored.getvalue(), "random")
    vocabulary = Vocabulary(pieces, pieces, ("en",))
    assert vocabulary.sizes == (size, None)
    model = nnx.jit(lambda: build_model(config.model, VocabSizes(size), nnx.Rngs(hash_key(0))))()
    model.embedding.table[...] *= EMBEDDING_SIZE
    mesh = make_mesh(devices=jax.devices()[:1])
    return gshard_moe.TrainedModel(config, vocabulary, {}, mesh, split_weights(model)[1])


def ours(model: gshard_moe.TrainedModel, source_BL: np.ndarray, precision: str) -> timing.Run:
    engine, requests = Engine(model), [Request(ids, Direction("de", "en")) for ids in source_BL]
    # A large length penalty makes every output run to its limit. The end mark takes a step too.
    options = {"max_length": LENGTH - 1, "length_penalty": 8.0, "precision": precision}
    decode = model.config.decode.updated(beam_size=BEAMS, **options)

    def run() -> None:
        assert all(len(best.ids) == LENGTH - 1 for [best] in engine(requests, decode))

    return run


def on_random_weights(key: str, pairs: timing.Pairs, notes: dict[str, Any], scratch: Path) -> float:
    name, precisions, compute_type = RANDOM[key]
    # With a tied output layer, random weights repeat one token, which uses one pair of experts.
    config = shape(name, "model.tie_output=false")
    size = config.data.vocab.size
    source_BL = np.random.default_rng(0).integers(3, size - 2, (SENTENCES, LENGTH))
    model = random_model(config)
    runs = {precision: ours(model, source_BL, precision) for precision in precisions}
    seconds = timing.alternate(runs, 2)
    precision = min(seconds, key=lambda name: min(seconds[name]))

    tokens = ["<unk>", "<s>", "</s>", *map(str, range(3, size))]
    sources = source_BL.astype(str).tolist()
    ctranslate2_peer.save_random(config.model, tokens, scratch / key)
    options = {"beam_size": BEAMS, "min_decoding_length": LENGTH, "max_decoding_length": LENGTH}
    translate, settings = ctranslate2_peer.fastest(
        scratch / key, compute_type, sources, 2, **options
    )

    def peer() -> None:
        assert all(len(output) == LENGTH for output in translate(sources))

    notes[key] = f"ours in {precision}; CTranslate2 with {settings}"
    contenders = {f"{name} ct2 {compute_type}": peer, f"{name} ours {precision}": runs[precision]}
    return pairs.ratio(contenders, 9)


def on_real_text(text: Path, pairs: timing.Pairs, notes: dict[str, Any], scratch: Path) -> float:
    """From text to text. The peer runs the model as its own converter makes it."""
    import transformers

    lines = text.read_text("utf-8").splitlines()[:REAL_SENTENCES]
    gshard_moe.import_model(REAL_MODEL, scratch / "ours")
    translator = gshard_moe.Translator.load(scratch / "ours")
    ctranslate2.converters.TransformersConverter(REAL_MODEL).convert(str(scratch / "peer"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)

    def tokenized() -> list[list[str]]:
        encoded = tokenizer([f"translate English to German: {line}" for line in lines])
        return list(map(tokenizer.convert_ids_to_tokens, encoded.input_ids))

    options = {"beam_size": BEAMS, "length_penalty": translator.decode.length_penalty}
    options["max_decoding_length"] = 2 * max(map(len, tokenized())) + 16
    translate, settings = ctranslate2_peer.fastest(
        scratch / "peer", "float32", tokenized()[::5], 1, **options
    )
    found: dict[str, list[str]] = {}

    def peer() -> None:
        found["peer"] = list(map(tokenizer.convert_tokens_to_string, translate(tokenized())))

    def own() -> None:
        found["ours"] = translator.translate(lines, "de", beam_size=BEAMS, **RAW)

    ratio = pairs.ratio({"t5-small ct2 float32": peer, "t5-small ours float32": own}, 2)
    words = {name: len(" ".join(texts).split()) for name, texts in found.items()}
    same = sum(a.split() == b.split() for a, b in zip(*found.values(), strict=True))
    notes[REAL] = f"CTranslate2 with {settings}; words written: {words}; {same} lines are the same"
    return ratio


def main() -> None:
    parser = timing.command_line(__doc__, [*RANDOM, REAL])
    corpora = os.environ.get("GSHARD_MOE_TEST_DATA")
    help = f"WMT22's English text, for {REAL}; by default $GSHARD_MOE_TEST_DATA/{WMT22}"
    parser.add_argument("--text", type=Path, default=corpora and Path(corpora, WMT22), help=help)
    arguments = parser.parse_args()
    pairs, ratios, notes = timing.Pairs(), {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for key in arguments.keys:
            if key in RANDOM:
                ratios[key] = on_random_weights(key, pairs, notes, Path(scratch))
            elif arguments.text:
                ratios[key] = on_real_text(arguments.text, pairs, notes, Path(scratch))
            else:
                print(f"{key} is left out, as it needs --text.", file=sys.stderr)
    timing.report(pairs.seconds, ratios, settings=notes)


if __name__ == "__main__":
    main()
