import json
import math
import re

import jax
import numpy as np
import pytest
from flax import nnx

from gshard_moe import Generator
from gshard_moe.config import Direction, load_config
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.data.prepared.stream import TrainingRows
from gshard_moe.data.tokenizers.vocabulary import build_vocabulary
from gshard_moe.errors import UserError
from gshard_moe.evaluation.likelihood import Likelihood
from gshard_moe.preparation.rows import with_rows
from gshard_moe.sharding import make_mesh
from tests import small
from tests.commands import metrics
from tests.stored import call, in_process


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("lm")
    in_process("train", "--config=tiny_lm", f"--workdir={path}", "--set=model.dtype=float32")
    return path


@pytest.fixture(scope="module")
def generator(folder):
    return Generator.load(folder)


def test_cached_decoding_equals_the_full_pass():
    model = small.model("model.encoder_layers=0", "data.directions=en")
    batch = small.batch(4)

    @nnx.jit
    def both(model):
        return small.decoded(model, batch, 16), model.embedding.logits(model(batch)[0])

    first_BL = batch["target_segment"] == 1
    cached, full = both(model)
    small.assert_trees_close(cached[first_BL], full[first_BL])


def test_a_long_line_fills_several_rows_and_loses_no_token(tmp_path):
    lines = [" ".join(map(str, range(60))), "", "a short line"]
    (tmp_path / "text.txt").write_text("\n".join(lines))
    config = load_config("tiny_lm", [f"data.train={tmp_path}/text.txt"])
    vocabulary = build_vocabulary(config.data, corpus := training_corpus(config.data))
    prepared = with_rows(corpus, vocabulary, {})
    batch = TrainingRows(config, prepared, vocabulary).load(np.arange(prepared.bitexts[0].rows))
    tokens = [i for ids in vocabulary.encode_target(lines[::2]) for i in ids]
    assert len(tokens) > 4 * 32 and not batch["source_segment"].any()
    assert sorted(batch["target"][batch["target_segment"] > 0]) == sorted(tokens)
    assert batch["target_position"].max() == 31


def test_eval_gives_the_perplexity_of_the_dev_loss(folder):
    done = in_process("eval", f"--workdir={folder}", "--split=dev", "--step=best", "--json")
    summary, last = json.loads(done.stdout), metrics(folder)[-1]
    assert summary["perplexity"] == pytest.approx(math.exp(last["dev_loss"]), rel=1e-5)
    assert 1 < summary["perplexity"] == summary["languages"]["en"]["perplexity"] < 6


def test_a_line_is_as_likely_alone_as_among_others(generator):
    likelihood, texts = Likelihood(generator.model), ["in 12 days", "3 meters, " * 20, "Monday"]
    alone = [likelihood.total({Direction("", "en"): [(text, text)]}) for text in texts]
    together = likelihood.total({Direction("", "en"): [(text, text) for text in texts]})
    assert together == pytest.approx(tuple(np.sum(alone, axis=0)), rel=1e-5)
    assert together[1] == sum(map(len, generator.model.vocabulary.encode_target(texts)))


@pytest.mark.eight_devices
@pytest.mark.slow
def test_samples_and_likelihoods_are_the_same_in_another_layout(folder):
    alone = Generator.load(folder, mesh=make_mesh(devices=jax.devices()[:1]))
    spread = Generator.load(folder, overrides=["sharding.layout=gspmd_2d"])
    assert spread.generate("Monday,", samples=4, top_p=0.8) == alone.generate(
        "Monday,", samples=4, top_p=0.8
    )
    lines = {Direction("", "en"): [("in 12 days", "in 12 days")]}
    assert Likelihood(spread.model).total(lines) == pytest.approx(
        Likelihood(alone.model).total(lines), rel=1e-5
    )


def test_it_has_the_precisions_and_penalties_of_translation(generator):
    greedy = {"prompt": "1111", "temperature": 0}
    assert generator.generate(**greedy, precision="int8") == generator.generate(**greedy)
    [ids] = generator.model.vocabulary.encode_target(
        generator.generate("1 1", temperature=0, no_repeat_ngram=1)
    )
    assert all(ids.count(i) == 1 for i in ids[4:])


def test_samples_continue_the_prompt_and_follow_the_seed(generator, folder):
    lines = generator.generate("Monday,", samples=4, top_p=0.8)
    assert all(re.fullmatch(r"Monday, \w+ \d+, \d+", line) for line in lines)
    assert len(set(lines)) == 4 and lines != generator.generate(
        "Monday,", samples=4, top_p=0.8, seed=1
    )
    done = in_process(
        "generate", f"--workdir={folder}", "--prompt=Monday,", "--samples=3", "--top_p=0.8"
    )
    assert done.stdout.splitlines() == lines[:3]


def test_it_can_be_resized_and_reported(folder, tmp_path):
    call("resize", f"--workdir={folder}", f"--output={tmp_path / 'grown'}", "--num_experts=16")
    call("resize", f"--workdir={tmp_path / 'grown'}", f"--output={tmp_path}", "--num_experts=4")
    call("report", f"--workdir={tmp_path}")
    page = (tmp_path / "report.html").read_text()
    assert "Perplexity" in page and "Decoder layer 2" in page and "BLEU" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "1 " * 40}, "Shorten it"),
        ({"prompt": "caf\udce9"}, "UTF-8"),
        ({"top_p": 0}, "top_p"),
        ({"lang": "de"}, "'de'"),
    ],
)
def test_bad_options(generator, options, message):
    with pytest.raises(UserError, match=message):
        generator.generate(**options)


def test_each_kind_of_model_refuses_the_other_kinds_work(folder, trained, refusal):
    assert "Use `generate`" in refusal("translate", f"--workdir={folder}")
    assert "Use `translate`" in refusal("generate", f"--workdir={trained}")
    assert "encoder_layers to 0" in refusal("check", "--config=tiny", "--set=data.directions=en")
    mistyped = "--set=data.dev={path: cldr, directions: de}"
    assert "'de' is not a direction" in refusal("check", "--config=tiny", mistyped)
    assert "plain text" in refusal("check", "--config=tiny_lm", "--set=data.train=a.tsv")


@pytest.mark.parametrize("language", ["en", "pt-BR"])
def test_a_language_survives_being_stored(language):
    assert Direction.parse(str(Direction("", language))) == ("", language)
