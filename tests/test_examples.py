import contextlib
import gzip
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gshard_moe
from gshard_moe import Translator, UserError
from gshard_moe.data.formats.readers import READERS
from tests.commands import command, metrics, settings
from tests.compiling import as_for_users
from tests.stored import call, weights

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = [
    "model={width: 16, hidden: 16, encoder_layers: 1, decoder_layers: 1, moe_every: 1}",
    "model.routing.group_size=32",
    "data.batch_rows=8",
    "train={log_every: 1, eval_every: 0, optimizer: {warmup_steps: 1}}",
    "decode.max_length=6",
]


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_examples_are_short(path):
    assert len(path.read_text().splitlines()) < 60


@pytest.mark.slow
def test_the_model_learns_with_one_expert_on_each_device():
    program = [sys.executable, EXAMPLES / "own_model.py"]
    shown = subprocess.check_output(program, text=True, timeout=600)
    first, *_, last = map(float, re.findall(r"error (\S+)", shown))
    assert last < first / 10
    assert "all-to-alls in a step: 4" in shown and "(1, 32, 64)" in shown


@pytest.mark.slow
@pytest.mark.eight_devices
def test_the_router_trains_on_a_mesh_resumes_and_translates(tmp_path, caplog, refusal):
    run, plugin = tmp_path / "run", f"--plugin={EXAMPLES / 'own_router.py'}"
    router = "model.routing={router: by_language, options: {penalty: 0.5}}"
    flags = plugin, "--config=tiny", f"--workdir={run}", *settings(*SMALL, router)
    for steps in 3, 6:
        call("train", *flags, "--mesh=data=2,expert=4", f"--steps={steps}")
    first, *_, last = lines = metrics(run)
    assert len(lines) == 6 and first["router/offset_penalty"] == 0 < last["router/offset_penalty"]
    ours = last["cross_entropy"] + 0.01 * last["balance_loss"] + 0.001 * last["z_loss"]
    assert last["loss"] - ours == pytest.approx(last["router/offset_penalty"], abs=2e-6)

    [offsets] = weights(run)["encoder.repeats.0.blocks.0.feed_forward.router.offsets"]
    unknown, german, english, french = offsets
    assert german.all() and french.all() and not np.any([unknown, english])

    translator = Translator.load(run)
    found = {
        source: translator.nbest(["3 Meter"], 1, source_lang=source)[0][0].score
        for source in ("de", "fr")
    }
    assert found["de"] != found["fr"]
    call("export", plugin, f"--workdir={run}", f"--output={tmp_path / 'copy'}")
    other = "--set=model.routing={router: top_k, options: null}"
    assert "does not fit this model" in refusal("translate", f"--workdir={run}", other)
    grown = f"--output={tmp_path / 'grown'}", "--num_experts=16"
    assert "weights of its own" in refusal("resize", f"--workdir={run}", *grown)

    done = command("translate", f"--workdir={run}", input="3 Meter\n", status=2)
    assert "router 'by_language' is not registered" in done.stderr and "--plugin" in done.stderr


@pytest.mark.slow
def test_a_sweep_scores_the_router_with_its_languages_at_its_best_step(tmp_path):
    gshard_moe.load_plugin(EXAMPLES / "own_router.py")
    for language, text in {"de": "ja\nnein\n", "en": "yes\nno\n"}.items():
        (tmp_path / f"t.{language}").write_text(text)
    texts = [f"data.{split}={tmp_path}/t.{{lang}}" for split in ("train", "dev", "test")]
    frozen = "train={steps: 9, eval_every: 1, patience: 1, optimizer: {learning_rate: 1e-30}}"
    overrides = [
        *SMALL,
        *texts,
        frozen,
        "data.directions=de-en",
        "model.routing.router=by_language",
    ]
    summary = gshard_moe.run_sweep(gshard_moe.load_config("tiny", overrides), tmp_path / "all", 8)
    assert [run["step"] for run in summary["runs"]] == [1, 1]
    assert len(metrics(tmp_path / "all/e8")) == 2 and (tmp_path / "all/e8/eval/1/test").is_dir()


@pytest.mark.slow
def test_the_objective_adds_a_teachers_term(trained, tmp_path):
    gshard_moe.load_plugin(EXAMPLES / "own_objective.py")
    objective = "train.objective=distill", f"train.objective_options.teacher={trained}"
    config = gshard_moe.load_config(
        "tiny", [*SMALL, *objective, "model.num_experts=1", "train.steps=20"]
    )
    gshard_moe.train(config, tmp_path / "student")
    first, *_, last = metrics(tmp_path / "student")
    assert last["divergence"] < 0.9 * first["divergence"]
    assert last["loss"] == pytest.approx((last["cross_entropy"] + last["divergence"]) / 2)

    other = config.updated(data=config.data.updated(directions="es-en"))
    with pytest.raises(UserError, match="teacher's vocabulary"):
        gshard_moe.train(other, tmp_path / "other")


def test_the_reader_feeds_check(tmp_path, capsys, refusal, monkeypatch):
    for table in "_parts", "_versions":  # it takes the place of our own reader
        monkeypatch.setattr(READERS, table, dict(getattr(READERS, table)))
    path = tmp_path / "de.po.gz"
    catalogue = (
        'msgid ""\nmsgstr "Language: de\\n"\n\nmsgid "Greetings"\nmsgstr "Grüße"\n\n'
        'msgid "a file"\nmsgid_plural "files"\nmsgstr[0] "eine Datei"\nmsgstr[1] "Dateien"\n\n'
        '#, fuzzy\nmsgid "Open"\nmsgstr "Zu"\n'
    )
    path.write_bytes(gzip.compress(catalogue.encode()))
    source = f"{{path: {path}, options: {{written_in: en}}}}"
    flags = [f"--plugin={EXAMPLES / 'own_reader.py'}", "--config=tiny"]
    flags += settings("data.directions=de-en", f"data.train={source}")
    call("check", *flags)
    assert re.search(r"de-en +2 ", capsys.readouterr().out)
    path.write_bytes(gzip.compress(b'msgid "yes"\nmsgstr "ja"\n'))
    assert "has no Language header" in refusal("check", *flags)


@pytest.mark.slow
def test_the_released_callback_for_mlflow_gets_every_logged_step(tmp_path):
    offline = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}
    example = Path(__file__).parent / "released/ffb4b15/examples/mlflow_tracking.py"
    program = [sys.executable, example, "tiny", "run", "train.steps=20"]
    subprocess.run(program, cwd=tmp_path, env=as_for_users() | offline, check=True, timeout=600)
    with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        query = "SELECT step, value FROM metrics WHERE key = 'loss' ORDER BY step"
        losses = store.execute(query).fetchall()
        settings = dict(store.execute("SELECT key, value FROM params"))
    assert losses == [(line["step"], line["loss"]) for line in metrics(tmp_path / "run")]
    assert len(losses) == 2 and settings["model.num_experts"] == "8"
