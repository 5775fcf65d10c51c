"""A translator without an encoder reads a prompt, and every command takes it as any other."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import gshard_moe
from gshard_moe import Generator, TrainedModel, Translator, UserError, load_config
from gshard_moe.config import Direction
from gshard_moe.config.loading import presets
from gshard_moe.convert import to_transformers
from gshard_moe.data.batching.batches import joined_batch
from gshard_moe.data.batching.packing import pack, pack_sharing
from gshard_moe.data.corpus.discovery import held_out_corpus
from gshard_moe.decoding.beam_search import length_penalty
from gshard_moe.decoding.engine import Engine
from gshard_moe.decoding.scoring import PairScorer
from gshard_moe.decoding.slots import Request
from gshard_moe.evaluation.likelihood import Likelihood
from gshard_moe.layers.noise import hash_key
from gshard_moe.layers.weights import split_weights
from gshard_moe.models import build_model
from gshard_moe.runs.record import Record
from tests.commands import metrics, settings
from tests.stored import in_process

DE_EN = Direction("de", "en")
SHAPE = (
    "model={encoder_layers: 0, architecture: qwen3, activation: swiglu, kv_heads: 1, dropout: 0}",
    "data={row_length: 64, batch_rows: 16}",
    "data.prompt=From {source_lang}: {source} =",
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder_only") / "run"
    training = "train={steps: 900, eval_every: 900, eval_sentences: 16, log_every: 300}"
    gshard_moe.train(load_config("tiny", [*SHAPE, training]), folder)
    return folder


@pytest.fixture(scope="module")
def sources():
    [german, _] = held_out_corpus(load_config("tiny").data, "test", [])
    return [line[0] for line in german.lines()][:24]


def test_a_row_holds_pairs_as_sequences_and_only_targets_are_scored():
    end = 9  # which a chat's prompt holds too
    [row] = pack([[5, 0, end, 6], [5, 7]], [[0, 8, end], [end]], 10, joined=True)
    batch = {name: x[0].tolist() for name, x in joined_batch(row[None], end).items()}
    assert batch["target_input"] == [5, 0, 9, 6, 0, 8, 5, 7, 0, 0]
    assert batch["target"] == [0, 0, 0, 0, 8, 9, 0, 9, 0, 0]
    assert batch["target_segment"] == [0, 0, 0, 1, 1, 1, 0, 2, 0, 0]
    assert batch["source_segment"] == [1, 1, 1, 0, 0, 0, 2, 0, 0, 0]
    assert batch["target_position"] == [0, 1, 2, 3, 4, 5, 0, 1, 0, 0]


def test_a_row_holds_the_start_of_its_prompts_once():
    [row] = pack_sharing([[5, 0, 6, 1, 2], [5, 0, 7, 2]], [[8, 9], [9]], 9)
    batch = {name: x[0].tolist() for name, x in joined_batch(row[None], 9).items()}
    assert batch["target_input"] == [5, 0, 6, 1, 2, 8, 7, 2, 0]
    assert batch["source_segment"] == [-1, -1, 1, 1, 0, 0, 2, 0, 0]
    assert batch["target_segment"] == [0, 0, 0, 0, 1, 1, 0, 2, 0]
    assert batch["target_position"] == [0, 1, 2, 3, 4, 5, 2, 3, 0]


@pytest.mark.parametrize(
    ("overrides", "prompt"),
    [
        ([], "{source}"),
        (["data.prompt=Into {target_lang}:"], "Into {target_lang}: {source}"),
        (
            [r"data.prompt={source_lang}: {source}\n[{target_lang}]"],
            "{source_lang}: {source}\n[{target_lang}]",
        ),
        (["data.prompt=[INST] {source} [/INST]"], "[INST] {source} [/INST]"),
        (["data.directions=en"], None),
    ],
)
def test_the_prompt_of_a_config(overrides, prompt):
    config = load_config("tiny", ["model.encoder_layers=0", *overrides])
    assert config.data.prompt == prompt and config.translates == bool(prompt)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.prompt=From {src}: ", r"\{src\} is unknown"),
        ("data.prompt=a {{ source }}", "single braces"),
        ("data.prompt=a {source} {source}", "more than once"),
        ("data.directions=[de-en, en]", "'en' is not a direction"),
        ("model.encoder_layers=2", "data.prompt is for a translator without an encoder"),
    ],
)
def test_bad_configs(override, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", [*SHAPE, override])


def test_it_learns_and_needs_the_language_that_its_prompt_names(run):
    assert metrics(run)[-1]["dev_bleu"] > 60
    translator = Translator.load(run)
    [ids] = translator.vocabulary.framed_sources(DE_EN, ["3 Meter"], None)
    assert translator.vocabulary.decode_target(ids[1:-1]) == "From German: 3 Meter ="
    with pytest.raises(UserError, match="give a source_lang"):
        translator.translate(["3 Meter"])
    with pytest.raises(UserError, match="Use `translate`"):
        Generator.load(run)
    with pytest.raises(UserError, match=r"data\.prompt is From"):
        gshard_moe.export(run, run.with_name("out"), overrides=["data.prompt=a {source}"])
    [(_, routes)] = translator.nbest_with_routes(["3 Meter"], 1, "en", "de")
    assert len(routes["source"]) == len(ids) - 1
    assert all(len(x["experts"]["decoder_2"]) == 2 for x in routes["source"] + routes["target"])


@pytest.mark.parametrize(
    ("positions", "mesh"),
    [
        ("rotary", None),
        pytest.param("sinusoidal", None, marks=pytest.mark.slow),
        pytest.param("relative", None, marks=pytest.mark.slow),
        pytest.param(
            "relative", "data=2,expert=4", marks=[pytest.mark.slow, pytest.mark.eight_devices]
        ),
    ],
)
def test_the_search_scores_as_the_training_pass_does(run, sources, positions, mesh):
    record = Record.open(run)
    config = record.config.updated(model=record.config.model.updated(positions=positions))
    model = TrainedModel(config, record.vocabulary, record.directions, mesh)
    rng, rngs = np.random.default_rng(0), nnx.Rngs(hash_key(0))
    weights = split_weights(
        nnx.jit(lambda rngs: build_model(config.model, model.sizes, rngs))(rngs)
    )[1]
    model.weights = jax.tree.map(lambda w: np.float32(w + rng.normal(0, 0.2, w.shape)), weights)
    decode = config.decode.updated(batch_size=8, max_length=9)
    prompts = list(model.vocabulary.framed_sources(DE_EN, sources, None))
    engine, scorer, end = Engine(model), PairScorer(model), model.vocabulary.ends[1]

    nats, _ = Likelihood(model).total({DE_EN: [(text, text) for text in sources]})  # in shared rows
    assert -nats == pytest.approx(sum(Translator(model).score(sources, sources, "en", "de")), 1e-5)

    # With a start that all share, with none, and with a prompt of a single token.
    for own in prompts, [ids[1 + i % 3 :] for i, ids in enumerate(prompts)] + [prompts[0][:1]]:
        best = [output for [output] in engine([Request(ids, DE_EN) for ids in own], decode)]
        pairs = [(ids, [*output.ids, end]) for ids, output in zip(own, best, strict=True)]
        penalty_N = length_penalty(np.array([len(ids) for _, ids in pairs]), decode.length_penalty)
        expected_N = np.array(scorer(pairs, DE_EN)) / penalty_N
        np.testing.assert_allclose([output.score for output in best], expected_N, atol=2e-4)


def test_every_preset_with_experts_and_no_encoder_fits_transformers():
    configs = [load_config(name) for name in presets()]
    own = [x for x in configs if x.model.num_experts > 1 and not x.model.encoder_layers]
    assert len(own) >= 4
    assert not [reason for config in own for reason in to_transformers.misfits(config, None)]


@pytest.mark.slow
def test_the_commands(run, sources, tmp_path):
    def translated(folder):
        flags = f"--workdir={folder}", "--source_lang=de"
        return in_process("translate", *flags, input="\n".join(sources)).stdout

    in_process("resize", f"--workdir={run}", f"--output={tmp_path}/grown", "--num_experts=16")
    assert translated(tmp_path / "grown") == translated(run)
    in_process("resize", f"--workdir={run}", f"--output={tmp_path}/pruned", "--num_experts=4")
    found = json.loads(in_process("compare", run, tmp_path / "pruned", "--json").stdout)
    assert "de-en" in str(found)
    assert json.loads(in_process("report", f"--workdir={run}", "--json").stdout)["expert_load"]
    right, wrong = Translator.load(run).score(["3 Meter"] * 2, ["3 meters", "3 days"], "en", "de")
    assert wrong < right < 0

    short = settings("train={steps: 4, eval_every: 0}", "decode={max_length: 4, beam_size: 1}")
    in_process("distill", f"--teacher={run}", f"--workdir={tmp_path}/student", *short)
    assert metrics(tmp_path / "student")[-1]["divergence"] > 0
    flags = "--config=tiny", "--num_experts=4", f"--workdir={tmp_path}/sweep", "--json"
    assert (
        len(json.loads(in_process("sweep", *flags, *settings(*SHAPE), *short).stdout)["runs"]) == 2
    )


@pytest.mark.slow
def test_a_prepared_folder_serves_only_its_own_prompt(tmp_path):
    folder = f"data.prepared={tmp_path}/rows"
    in_process("prepare", "--config=tiny", f"--output={tmp_path}/rows", *settings(*SHAPE))
    with gshard_moe.Trainer(load_config("tiny", [*SHAPE[:2], folder]), tmp_path / "a") as trainer:
        assert trainer.config.data.prompt.startswith("From") and trainer.train_step()["loss"] > 0
    for other in [*SHAPE[:2], "data.prompt=a {source}"], [SHAPE[1]]:
        with pytest.raises(UserError, match=r"prepared with data\.prompt"):
            gshard_moe.Trainer(load_config("tiny", [*other, folder]), tmp_path / "b")


@pytest.mark.slow
def test_it_exports_as_qwen3_moe_and_comes_back(run, sources, tmp_path):
    from tests.convert.public_models import RAW, readme_program

    expected = Translator.load(run).translate(sources, "en", "de", beam_size=1, **RAW)
    gshard_moe.export(run, tmp_path / "out", format="transformers", overrides="decode.beam_size=1")
    program = readme_program(tmp_path / "out")
    assert program["model"].config.model_type == "qwen3_moe"
    assert list(map(program["translate"], sources)) == expected
    gshard_moe.import_model(tmp_path / "out", tmp_path / "again")
    again = Translator.load(tmp_path / "again")
    assert again.translate(sources, "en", "de", beam_size=1, **RAW) == expected
