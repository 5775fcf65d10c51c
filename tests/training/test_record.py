"""A run folder says what happened to it."""

import base64
import hashlib
import json
import shutil

import numpy as np
import pytest

import gshard_moe
from gshard_moe import Trainer, UserError
from gshard_moe.data.prepared.stream import TrainingRows
from gshard_moe.runs.checkpoints import Checkpoints
from gshard_moe.runs.record import Record
from tests.commands import metrics
from tests.released.observe import FIRST
from tests.stored import call, contents
from tests.training.small_runs import history, saved, small


def write_texts(folder, count=500):
    lines = {"train": range(count), "dev": range(1000, 1008), "other": range(2000, 2008)}
    for name, numbers in lines.items():
        (folder / f"{name}.en").write_text("".join(f"There are {n} cats.\n" for n in numbers))


def config_in(folder, *overrides):
    return small(*(f"data.{s}={folder}/{s}.{{lang}}" for s in ("train", "dev")), *overrides)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_texts(folder := tmp_path_factory.mktemp("original"))
    gshard_moe.train(config_in(folder), folder / "run")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    """A copy of the run and its text."""
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture
def rows_loaded(monkeypatch):
    numbers, load = [], TrainingRows.load

    def noting(self, wanted):
        numbers.extend(wanted[wanted >= 0].tolist())
        return load(self, wanted)

    monkeypatch.setattr(TrainingRows, "load", noting)
    return numbers


def test_each_start_adds_a_line_which_the_report_shows(folder, caplog, capsys):
    run = folder / "run"
    gshard_moe.train(config_in(folder, "train.steps=14"), run)
    before = (run / "history.jsonl").read_bytes()
    write_texts(folder, 50)
    gshard_moe.train(config_in(folder, "train.steps=16", "train.log_every=1"), run)
    assert "has changed since the last start: 50 lines, from 500" in caplog.text
    assert (run / "history.jsonl").read_bytes().startswith(before)

    first, moved, cut = history(run)
    assert [(x["from_step"], x["to_step"]) for x in history(run)] == [(0, 12), (12, 14), (14, 16)]
    assert cut["changed"] == {"train.steps": [14, 16], "train.log_every": [2, 1]}
    digests = [start["sources"][0]["digest"] for start in (first, moved, cut)]
    assert digests[0] == digests[1] != digests[2]
    assert first["devices"] == {"kind": "cpu", "count": 1} and first["versions"]["jax"]

    call("report", f"--workdir={run}", "--json")
    data = json.loads(capsys.readouterr().out)
    assert data["history"] == history(run)
    assert data["curves"]["Loss"]["loss"]["values"] == [line["loss"] for line in metrics(run)]
    assert np.shape(data["expert_load"]["Decoder layer 1"]["choices"]) == (1, 8)
    page = (run / "report.html").read_text()
    picture = base64.b64decode(page.partition("base64,")[2].partition('"')[0])
    assert b'id="start-12"' in picture and b'id="start-14"' in picture
    assert "train.log_every: 2 → 1" in page and "500 → 50 lines" in page


def test_a_copy_of_weights_remembers_where_they_came_from(original, tmp_path):
    gshard_moe.export(original / "run", tmp_path / "out")
    [line] = history(tmp_path / "out")
    assert line["command"] == "export" and line["origin"]["history"] == history(original / "run")
    measured = gshard_moe.evaluate(tmp_path / "out", "dev")["measured"]
    assert line["origin"]["digests"] == [measured["checkpoint"]["digest"]]


def test_another_batch_size_goes_on_from_the_next_row(folder, rows_loaded):
    gshard_moe.train(config_in(folder, "data.batch_rows=16", "train.steps=14"), folder / "run")
    assert sorted(rows_loaded) == list(range(12 * 8, 12 * 8 + 2 * 16))
    *_, before, last = metrics(folder / "run")
    assert last["epochs"] / before["epochs"] == pytest.approx(128 / 96)
    new_tokens = 2 * last["tokens_per_second"] * last["step_seconds"]
    assert last["tokens_seen"] - before["tokens_seen"] == pytest.approx(new_tokens)
    assert last["max_load/decoder_1"] == last["max_load"] > 1


@pytest.mark.slow
def test_a_released_run_implies_its_position_and_keeps_its_best(tmp_path, rows_loaded, monkeypatch):
    for name in ("adamw", "text"):
        shutil.copytree(FIRST / name, tmp_path / name)
    run = Record.open(tmp_path / "adamw")
    rows = run.config.data.batch_rows
    config = run.config_with([f"data.batch_rows={2 * rows}", "train.steps=301"])
    with Trainer(config, run) as trainer:
        trainer.compile()  # and is killed, with the new config in place of the old
    rows_loaded.clear()
    gshard_moe.train(config, run)
    assert sorted(rows_loaded) == list(range(300 * rows, 302 * rows))
    assert [start.get("inferred") for start in history(run.path)] == [True, None, None]
    assert run.checkpoints.select("best") == [301] and 300 in saved(run.path)  # scored otherwise


def test_scores_say_what_they_measured_and_test_sets_have_names(folder):
    run, files = folder / "run", {"news": "other", "2019": "dev"}
    sets = [f"{{name: {name}, path: '{folder}/{f}.{{lang}}'}}" for name, f in files.items()]
    found = gshard_moe.evaluate(run, overrides=[f"data.test=[{', '.join(sets)}]"])
    assert [summary["name"] for summary in found] == list(files)
    for summary, path in zip(found, (folder / f"{f}.en" for f in files.values()), strict=True):
        stored = json.loads((run / "eval/12" / summary["name"] / "scores.json").read_text())
        [file] = stored["measured"]["files"]
        assert len(stored.pop("inputs")) == 64  # the digest by which `--watch` reuses a score
        assert stored == summary and list(stored["measured"]["overrides"]) == ["data.test"]
        assert (file["file"], file["lines"]) == (str(path), 8)
        assert file["digest"] == hashlib.sha256(path.read_bytes()).hexdigest()

    # Another file under the same name does not replace that score.
    other = gshard_moe.evaluate(
        run, "news", overrides=f"data.test={sets[1].replace('2019', 'news')}"
    )
    assert other["perplexity"] == found[1]["perplexity"] != found[0]["perplexity"]
    stored = json.loads((run / "eval/12/news/scores.json").read_text())
    assert stored.pop("inputs") and stored == found[0]
    with pytest.raises(UserError, match="Did you mean 'news'"):
        gshard_moe.evaluate(run, "new", overrides=f"data.test={sets[0]}")


def test_the_best_and_patience_compare_only_scores_of_one_dev_set(folder, caplog):
    run = folder / "run"
    (folder / "dev.en").write_text("Ξένες λέξεις, που δεν ξέρει.\n")
    overrides = "train={steps: 20, keep_checkpoints: 1, patience: 1}"
    gshard_moe.train(config_in(folder, overrides), run)
    scores = {line["step"]: line["dev_loss"] for line in metrics(run) if "dev_loss" in line}
    assert scores[12] < min(scores[16], scores[20])  # and yet the run went on after 16
    best = min([16, 20], key=scores.get)
    assert Checkpoints(run / "checkpoints").select("best") == [best]
    assert "without step 12: scored on another dev set" in caplog.text
    assert saved(run) == sorted({12, best, 20})


@pytest.mark.parametrize("text", ['{"dev_loss": 0.', "[]", '{"dev_loss": "low"}'])
def test_a_score_that_cannot_be_read_is_named(folder, text, caplog):
    (folder / "run/checkpoints/12/scores.json").write_text(text)
    assert Checkpoints(folder / "run/checkpoints").select("best") == [8]
    assert "12/scores.json cannot be read" in caplog.text


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ("seed=1", "another --workdir"),
        ("train.optimizer.learning_rate=0.5", "another --workdir"),
        ("data.temperature=2", "another --workdir"),
        ("decode.beam_size=9", "give them to `eval`"),
    ],
)
def test_a_change_that_can_have_no_effect_is_refused(original, change, remedy, refusal):
    before = contents(original)
    message = refusal("train", f"--workdir={original / 'run'}", f"--set={change}")
    assert f"{change.partition('=')[0]} can have no effect" in message and remedy in message
    assert contents(original) == before


def test_a_script_can_be_repeated_after_a_move_but_not_on_other_text(folder):
    stages = [config_in(folder), config_in(folder, "train.steps=14", "train.log_every=1")]
    assert [gshard_moe.train(config, folder / "run") for config in stages * 2] == [12, 14, 14, 14]
    write_texts(folder, 50)
    with pytest.raises(UserError, match=r"the text of data\.train can have no effect"):
        gshard_moe.train(stages[1], folder / "run")
