"""An imported model is a run like any other, and one of our own can be exported too."""

import json

import pytest

import gshard_moe
from gshard_moe import Translator, UserError
from gshard_moe.runs.record import Record
from tests.commands import metrics, settings
from tests.convert.public_models import ENGLISH, GERMAN, RAW, readme_program
from tests.stored import call, in_process

DECODER_ONLY = "model={encoder_layers: 0, positions: rotary, activation: swiglu}"
GREEK = ["Το σπίτι είναι μικρό.", "Το σπίτι τρέχει.", "Είναι μικρό!", "Το μικρό σπίτι."]


@pytest.mark.parametrize(
    ("name", "languages", "words"),
    [
        ("nllb", ("de", None), "give a source_lang"),
        ("nllb", (None, "en"), "give a target_lang"),
        ("m2m100", ("gsw", "en"), "does not write 'gsw'"),
        ("marian_two_tables", (None, "fr"), "does not translate from 'fr'"),
    ],
)
def test_languages_that_are_missing_or_unknown(public, name, languages, words):
    with pytest.raises(UserError, match=words):
        Translator.load(public(name)[1]).translate(["A dog."], *languages)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mt5", "m2m100", "nllb_moe", "marian_two_tables"])
def test_fine_tuning_adds_a_language_with_its_pieces(public, name, tmp_path):
    parent, run = public(name)[1], tmp_path / "run"
    for language, lines in ("en", ENGLISH), ("de", GERMAN), ("pnt", GREEK):
        (tmp_path / f"t.{language}").write_text("\n".join(lines * 2))
    old = Record.open(parent).vocabulary
    sizes = {key: n + 60 for key, n in zip(("size", "target_size"), old.sizes, strict=True) if n}
    data = {"directions": ["en-de", "en-pnt"], "vocab": sizes, "row_length": 96, "batch_rows": 4}
    data |= dict.fromkeys(("train", "test"), "t.{lang}")
    rate, steps = (0.005, 600) if "marian" in name else (0.02, 250)  # post-norm is delicate
    optimizer = {"learning_rate": rate, "warmup_steps": 30, "schedule": "linear"}
    train = {"steps": steps, "label_smoothing": 0, "optimizer": optimizer}
    model = {"dropout": 0, "routing": {"group_size": 96}}
    decode = {"beam_size": 1, "split_sentences": False}  # it learns a line of two sentences
    config = {"data": data, "train": train, "model": model, "decode": decode}
    (path := tmp_path / "my.yaml").write_text(json.dumps(config))
    in_process("train", f"--init_from={parent}", f"--config={path}", f"--workdir={run}")

    new = Record.open(run).vocabulary
    assert all(new.source.piece(i) == old.source.piece(i) for i in range(old.source.size))
    translator = Translator.load(run)
    assert translator.translate(ENGLISH, "pnt", "en", **RAW) == GREEK, metrics(run)[-1]
    gshard_moe.export(run, tmp_path / "out", format="transformers")
    translate = readme_program(tmp_path / "out")["translate"]
    assert (
        list(map(translate, ENGLISH)) == GERMAN == translator.translate(ENGLISH, "de", "en", **RAW)
    )
    gshard_moe.import_model(tmp_path / "out", tmp_path / "again")
    direction = gshard_moe.config.Direction("en", "pnt")
    ids, again = (
        v.encode(direction, ENGLISH, GREEK, 128)
        for v in (new, Record.open(tmp_path / "again").vocabulary)
    )
    assert list(map(list, ids)) == list(map(list, again))
    if name == "nllb_moe":
        found = json.loads(in_process("report", f"--workdir={run}", "--json").stdout)
        assert found["scores"][0]["directions"]["en-de"]["chrf"] == 100 and found["expert_load"]
        [(_, routes)] = translator.nbest_with_routes(ENGLISH[:1], 1, "de", "en")
        assert [token["token"] for token in routes["target"][:2]] == ["</s>", "deu_Latn"]
    else:
        gshard_moe.export(run, tmp_path / "ct2", format="ctranslate2")
        assert list(map(readme_program(tmp_path / "ct2")["translate"], ENGLISH)) == GERMAN


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "changes"),
    [
        ("ctranslate2", ["model={activation: swiglu, head_size: 8}", "data.vocab.target_size=500"]),
        ("ctranslate2", ["model={architecture: qwen3, heads: 4, kv_heads: 2, rope_base: 50}"]),
        ("ctranslate2", ["model={architecture: llama, heads: 4, kv_heads: 1}"]),
        ("ctranslate2", [DECODER_ONLY, "data.row_length=64", "data.directions=de-en"]),
        (
            "transformers",
            [DECODER_ONLY, "model={num_experts: 4, moe_every: 1}", "data.row_length=64"],
        ),
        ("transformers", ["model.architecture=m2m", "data.directions=[de-en,de-fr]"]),
    ],
)
def test_a_model_that_was_trained_here(format, changes, tmp_path):
    run, sentences = tmp_path / "run", ["vor 12 Tagen", "3 Meter", "in 5 Stunden"]
    short = settings(
        "train={steps: 200, eval_every: 0, checkpoint_every: 190}", "decode.beam_size=1"
    )
    changes = "model.num_experts=1", *changes
    in_process("train", "--config=tiny", f"--workdir={run}", *short, *settings(*changes))
    gshard_moe.export(run, tmp_path / "mean", average_last=2)
    expected = Translator.load(tmp_path / "mean").translate(sentences, "en")
    call(
        "export",
        f"--workdir={run}",
        f"--output={tmp_path / 'out'}",
        f"--format={format}",
        "--average_last=2",
    )
    assert len(set(expected)) == 3
    assert list(map(readme_program(tmp_path / "out")["translate"], sentences)) == expected
    if (
        "model.architecture=m2m" in changes
    ):  # imported again, its first input is each target's own tag
        gshard_moe.import_model(tmp_path / "out", tmp_path / "again")
        gshard_moe.export(tmp_path / "again", tmp_path / "ct2", format="ctranslate2")
        assert list(map(readme_program(tmp_path / "ct2")["translate"], sentences)) == expected


@pytest.mark.slow
def test_a_language_model_in_ctranslate2(tmp_path):
    from tests.training.small_runs import small

    gshard_moe.train(
        small("model.num_experts=1", "train={steps: 150, eval_every: 0}"), tmp_path / "run"
    )
    gshard_moe.export(tmp_path / "run", tmp_path / "out", format="ctranslate2")
    [expected] = gshard_moe.Generator.load(tmp_path / "run").generate("in 3", temperature=0)
    assert len(expected) > 4 and readme_program(tmp_path / "out")["generate"]("in 3") == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["switch", "nllb", "marian_two_tables", "mixtral", "qwen3"])
def test_lora_on_each_family_is_merged_into_its_export(public, name, tmp_path):
    for language, lines in ("en", ENGLISH), ("de", GERMAN):
        (tmp_path / f"t.{language}").write_text("\n".join(lines))
    parent, run = public(name)[1], tmp_path / "run"
    overrides = settings(
        f"data.train={tmp_path}/t.{{lang}}",
        "data={directions: en-de, row_length: 192, batch_rows: 2}",
        "train={steps: 60, log_every: 1, lora: {rank: 4}, optimizer: {learning_rate: 0.01}}",
        "model.dropout=0",
    )
    in_process("train", f"--init_from={parent}", f"--workdir={run}", *overrides)
    first, *_, last = metrics(run)
    assert last["loss"] < 0.95 * first["loss"]
    gshard_moe.export(run, tmp_path / "out", format="transformers")
    gshard_moe.import_model(tmp_path / "out", tmp_path / "again")
    trained, again = (
        Translator.load(x).score(ENGLISH, GERMAN, "de", "en") for x in (run, tmp_path / "again")
    )
    assert again == pytest.approx(trained, rel=1e-4)


@pytest.mark.slow
def test_an_llm_teaches_an_encoder_decoder(public, tmp_path):
    for language, lines in ("en", ENGLISH), ("de", GERMAN):
        (tmp_path / f"t.{language}").write_text("\n".join(lines))
    teacher, student = public("qwen3_moe")[1], tmp_path / "student"
    data = f"data.train={tmp_path}/t.{{lang}}", "data={directions: en-de, row_length: 256}"
    flags = f"--teacher={teacher}", f"--workdir={student}", "--method=translations", "--steps=2"
    in_process("distill", "--config=tiny", *flags, *settings(*data))
    [target] = student.glob("teacher_translations/*/target")
    expected = Translator.load(teacher).translate(ENGLISH, "de", "en")
    assert target.read_text("utf-8").split("\n")[:-1] == expected
    assert Translator.load(student).model.config.model.encoder_layers == 2

    gshard_moe.import_model(public("qwen3_moe")[0], tmp_path / "other", overrides="data.prompt=Say")
    flags = f"--teacher={tmp_path}/other", f"--workdir={tmp_path}/second", *flags[2:]
    in_process("distill", "--config=tiny", *flags, *settings(*data))
    [second] = tmp_path.glob("second/teacher_translations/*/target")
    assert second.read_bytes() != target.read_bytes()


def test_exports_that_cannot_be(trained, public, tmp_path, refusal):
    flags = "export", f"--workdir={trained}", f"--output={tmp_path / 'out'}"
    assert "model.architecture=t5 or m2m or marian" in refusal(*flags, "--format=transformers")
    assert "Did you mean 'ctranslate2'" in refusal(*flags, "--format=ctranslate")
    (tmp_path / "notes.txt").write_text("mine")
    mine = f"--workdir={public('t5')[1]}", f"--output={tmp_path}", "--format=transformers"
    assert "exists already" in refusal("export", *mine)
    other = f"--output={tmp_path / 'out'}", "--set=decode.batch_size=2"
    assert "cannot change decode.batch_size" in refusal("export", *mine, *other)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
