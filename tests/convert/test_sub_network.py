"""`resize --keep_langs` without a count, on models with random weights."""

import jax
import numpy as np
import pytest
from flax import nnx

import gshard_moe
from gshard_moe import TrainedModel, Translator, UserError
from gshard_moe.config import Direction
from gshard_moe.data.tokenizers.pieces import Pieces, train_pieces
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.layers.weights import split_weights
from gshard_moe.models import VocabSizes, build_model
from gshard_moe.runs.record import Record
from tests import small
from tests.stored import call, store

pytestmark = pytest.mark.slow

LANGUAGES = ("de", "en", "fr")
SOURCES, TARGETS = ["a b c", "b a", "c c a b"], ["b b", "a c a", "c"]


def stored(folder, *overrides):
    """A model of all directions among three languages, with two MoE layers in each stack."""
    folder.mkdir()
    for language in LANGUAGES:
        (folder / f"t.{language}").write_text("a b c\n")
    config = small.config(
        f"data={{train: '{folder}/t.{{lang}}', directions: [xx-xx]}}",
        "model={num_experts: 16, moe_every: 1, routing: {languages: [de, en, fr]}}",
        *(f"model.{override}" for override in overrides),
    )
    pieces = Pieces(train_pieces(SOURCES, 300))
    vocabulary = Vocabulary(pieces, pieces, LANGUAGES)
    sizes, rng = VocabSizes(*vocabulary.sizes), np.random.default_rng(0)
    _, weights = split_weights(nnx.jit(lambda: build_model(config.model, sizes, nnx.Rngs(0)))())
    weights = jax.tree.map(lambda w: w + 0.1 * rng.standard_normal(w.shape, np.float32), weights)
    directions = {Direction(a, b): 1 for a in LANGUAGES for b in LANGUAGES if a != b}
    store(TrainedModel(config, vocabulary, directions, None, weights), folder / "a")
    return folder / "a"


def translator(folder):
    return Translator.load(folder)


def assert_same_scores(before, after, *directions):
    before, after = translator(before), translator(after)
    for source, target in map(Direction.parse, directions):
        scores = [own.score(SOURCES, TARGETS, target, source) for own in (before, after)]
        np.testing.assert_allclose(*scores, rtol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "languages", "counts", "stacks", "directions"),
    [
        ("routing.by=target_lang activation=swiglu", "de", [1], 0, "en-de fr-de"),
        (
            "routing.by=target_lang routing.score=sigmoid routing.normalize=none",
            "de",
            [1],
            0,
            "en-de fr-de",
        ),
        ("routing.by=source_lang routing.top_k=1", "fr", [1], 0, "fr-de fr-en"),
        (
            "routing.decoder_by=target_lang architecture=m2m shared_experts=1",
            "de",
            [16],
            1,
            "en-de fr-de",
        ),
        (
            "routing.encoder_by=source_lang routing.decoder_by=target_lang",
            "de,en",
            [3, 4],
            2,
            "de-en en-de",
        ),
    ],
)
def test_the_part_scores_as_the_whole(tmp_path, overrides, languages, counts, stacks, directions):
    whole, part = stored(tmp_path / "whole", *overrides.split()), tmp_path / "part"
    call("resize", f"--workdir={whole}", f"--output={part}", f"--keep_langs={languages}")
    model = Record.open(part).config.model
    assert model.num_experts in counts and len(model.expert_stacks) == stacks
    assert " ".join(sorted(map(str, Record.open(part).directions))) == directions
    assert_same_scores(whole, part, *directions.split())


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("routing.by=token", "Give --num_experts"),
        ("routing.decoder_by=target_lang", "the encoder routes by token"),
        ("routing.by=target_lang routing.top_k=1", "top-1 gate"),
    ],
)
def test_no_part_is_cut_that_would_not_be_exact(tmp_path, overrides, words):
    whole = stored(tmp_path / "whole", *overrides.split())
    with pytest.raises(UserError, match=words):
        gshard_moe.resize(whole, tmp_path / "part", keep_langs=["de", "en"])
    assert not (tmp_path / "part").exists()


def test_a_dense_model_grows_experts_by_language_in_one_stack(tmp_path):
    dense, grown = stored(tmp_path / "dense", "num_experts=1"), tmp_path / "grown"
    overrides = ["model.experts_in=encoder", "model.routing.by=source_lang"]
    gshard_moe.resize(dense, grown, 4, overrides=overrides)
    assert_same_scores(dense, grown, "de-fr")
    with pytest.raises(UserError, match=r"different model: model\.routing\.top_k"):
        Record.open(grown).config_with(["model.routing.top_k=1"])
    with pytest.raises(UserError, match="give a source_lang"):
        translator(grown).translate(SOURCES, "fr")
