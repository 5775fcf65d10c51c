"""One small sweep serves all: its dense run is also what `resize` grows."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from gshard_moe.config import load_config
from gshard_moe.experiments.arms import dense_baseline
from gshard_moe.models import VocabSizes
from gshard_moe.models.sizes import step_flops
from gshard_moe.runs.record import Record
from tests.commands import metrics, settings
from tests.stored import call, contents, in_process, log_probabilities, weights

pytestmark = pytest.mark.slow

SMALL = ["model.encoder_layers=1", "model.decoder_layers=1", "model.moe_every=1"]
SMALL += ["model.activation=swiglu", "decode.max_length=12", "train.eval_every=0"]
SMALL += ["train.checkpoint_every=150", "train.optimizer.schedule=linear"]
SMALL += ["eval.metrics=[chrf, ter]"]
FLAGS = ["--config=tiny", "--steps=200", "--num_experts=4", *settings(*SMALL)]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return folder, json.loads(in_process("sweep", f"--workdir={folder}", *FLAGS, "--json").stdout)


def test_runs_differ_only_in_their_experts_and_gains_have_intervals(swept):
    folder, summary = swept
    dense, sparse = summary["runs"]
    assert (dense["num_experts"], sparse["num_experts"]) == (1, 4)
    assert sparse["active_parameters"] - dense["active_parameters"] == 2 * 32 * 4  # the routers
    assert sparse["parameters"] > dense["parameters"] == dense["active_parameters"]
    models = {(folder / name / "sentencepiece.model").read_bytes() for name in ("dense", "e4")}
    real_tokens = [
        [round(line["tokens_per_second"] * line["step_seconds"], 3) for line in metrics(folder / n)]
        for n in ("dense", "e4")
    ]
    assert len(models) == 1 and real_tokens[0] == real_tokens[1]
    assert sparse["gain"] == pytest.approx(sparse["mean_bleu"] - dense["mean_bleu"])
    for scores in sparse, *sparse["tiers"].values(), *sparse["directions"].values():
        assert scores["interval"][0] < scores["gain"] < scores["interval"][1]
    assert all(f">{text}<" in Path(summary["plot"]).read_text() for text in ("de", "4 experts"))


def test_its_tables_are_also_files(swept):
    folder, summary = swept
    rows = list(csv.DictReader((folder / "tables/runs.test.csv").read_text().splitlines()))
    assert [int(row["parameters"]) for row in rows] == [x["parameters"] for x in summary["runs"]]
    assert (
        f"{summary['runs'][1]['mean_bleu']:.2f}" in (folder / "tables/gains.test.tex").read_text()
    )


def test_every_metric_has_a_gain_in_its_tables_and_its_page(swept):
    folder, summary = swept
    dense, sparse = summary["runs"]
    ter = sparse["gains"]["ter"]
    assert ter["gain"] == pytest.approx(sparse["mean_ter"] - dense["mean_ter"])
    assert ter["interval"][0] < ter["gain"] < ter["interval"][1]
    assert "TER" in (folder / "tables/metrics.test.csv").read_text()
    in_process("report", f"--workdir={folder}")
    page = (folder / "report.html").read_text()
    assert f"{ter['gain']:+.2f}" in page.partition("Gains by metric")[2].partition("</table>")[0]


def test_with_a_budget_of_time_each_run_gets_it_and_a_warning_is_said_once(tmp_path, refusal):
    for split, lines in ("train", "ein Hund\tone dog\n" * 9), ("test", "ein Hund\tone dog\n"):
        (tmp_path / f"{split}.tsv").write_text(f"de\ten\n{lines}")
    text = f"data={{directions: de-en, train: {tmp_path}/train.tsv, test: {tmp_path}/test.tsv}}"
    flags = (
        "sweep",
        "--config=tiny",
        f"--workdir={tmp_path}/s",
        "--num_experts=4",
        *settings(*SMALL),
    )
    done = in_process(*flags, *settings(text, "train.time=1s"), "--json")
    assert json.loads(done.stdout)["equal"] == "time" and "Timing" not in done.stderr
    assert {Record.open(tmp_path / "s" / n).config.train.time for n in ("dense", "e4")} == {"1s"}
    assert [done.stderr.count(words) for words in ("a leak", "by heart")] == [1, 1]
    assert "has a budget of 1s" in refusal(*flags, *settings(text, "train.time=0.5s"))


def test_a_sweep_resumes_where_it_stopped(swept, tmp_path):
    folder = Path(shutil.copytree(swept[0], tmp_path / "moved"))
    before = contents(folder / "dense")
    shutil.rmtree(folder / "e4/eval"), shutil.rmtree(folder / "e4/checkpoints/200")
    done = in_process("sweep", f"--workdir={folder}", *FLAGS)
    assert contents(folder / "dense") == before
    assert done.stderr.count("Translating") == 1 and "Resuming from step 150" in done.stderr
    assert f"{swept[1]['runs'][1]['gain']:+.2f}" in done.stdout and "95% interval" in done.stdout


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--num_experts=4,x", "as in 8,32"),
        ("--num_experts=1", "2 or more"),
        ("--set=train.optimizer.learning_rate=0.5", "other values of train.optimizer.learning"),
        ("--steps=100", "already at step 200"),
        ("--steps=300", "other values of train.steps"),
        ("--set=data.test=null", "scored on data.test"),
        ("--vary=model.routing.router=top_k,conditional", "needs model.shared_experts"),
        ("--mesh=expert=8", "4 experts do not divide"),
    ],
)
@pytest.mark.eight_devices
def test_mistakes_are_found_before_any_training(swept, refusal, flag, words):
    before = contents(swept[0])
    assert words in refusal("sweep", f"--workdir={swept[0]}", *FLAGS, flag)
    assert contents(swept[0]) == before


@pytest.mark.parametrize(
    "overrides", [[], ["model.routing.top_k=3", "model.shared_experts=1", "model.expert_hidden=8"]]
)
def test_the_baseline_has_equal_flops(overrides):
    config, vocab = load_config("tiny", overrides), VocabSizes(100)
    assert step_flops(dense_baseline(config), vocab) == step_flops(config, vocab)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_experts_make_up_for_weights_that_are_not_normalised(swept, tmp_path, score):
    routing = settings(f"model.routing={{score: {score}, normalize: none}}")
    dense, grown = swept[0] / "dense", tmp_path / "grown"
    call("resize", f"--workdir={dense}", f"--output={grown}", "--num_experts=8", *routing)
    np.testing.assert_allclose(log_probabilities(grown), log_probabilities(dense), atol=1e-2)


def test_dense_to_experts_keeps_the_outputs_and_then_learns(swept, tmp_path):
    dense, grown = swept[0] / "dense", tmp_path / "grown"
    before, extras = contents(dense), settings("model.shared_experts=1")
    call("resize", f"--workdir={dense}", f"--output={grown}", "--num_experts=4", *extras)
    np.testing.assert_allclose(log_probabilities(grown), log_probabilities(dense), atol=1e-4)
    assert contents(dense) == before

    in_process("train", f"--workdir={grown}")
    name = "decoder.repeats.0.blocks.0.feed_forward.wi"
    assert weights(grown, 0)[name].std(1).max() < 1e-6 and weights(grown)[name].std(1).mean() > 0.02
    losses = [[line["cross_entropy"] for line in metrics(run)] for run in (dense, grown)]
    assert losses[1][0] < losses[0][0] / 2 and losses[1][-1] < 0.9 * losses[0][-1]
