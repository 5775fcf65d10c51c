"""Ladders whose losses follow a known law, and one that is really trained."""

import csv
import json
import shutil

import pytest

import gshard_moe
from gshard_moe import UserError, load_config
from gshard_moe.experiments import ladder, scaling_law
from gshard_moe.experiments.arms import dense_baseline
from gshard_moe.experiments.ladder import at_width
from gshard_moe.models.sizes import active_size
from gshard_moe.runs.record import Record
from gshard_moe.training.divergence import Diverged
from tests.commands import settings
from tests.preparation.test_cluster import Cluster
from tests.stored import contents, in_process

BUDGETS = ["2s", "4s", "8s"]


START = "model.expert_hidden=32", "train.optimizer.warmup_steps=5"


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    """Runs `scale` on a machine and a law that are made up. All but training is real."""

    def scale(expert_power, diverges_at=None, own_ratio=1, **options):
        def loss(model, seconds):
            size = active_size(model)
            tokens = seconds * 4e8 / (size + 2e4) / (1.1 if model.num_experts > 1 else 1)
            of_size = 0.1 * (size * model.num_experts**expert_power / 1e6) ** -0.4
            return tokens, 1 + of_size + 0.03 * (tokens / 1e8) ** -0.5

        def train(arm, *_):
            if arm.name == diverges_at:
                raise Diverged("Training diverged.")
            return arm.config

        def measure(climb, path, config):
            if config.train.optimizer.schedule != "wsd":
                seconds = config.train.steps * 1500 / loss(config.model, 1)[0]
                return {"dev_loss": own_ratio * loss(config.model, round(seconds))[1]}
            tokens, found = loss(config.model, config.train.seconds)
            steps = round(tokens / 1500)
            counts = {"tokens": round(tokens), "steps": steps, "decoding_speed": tokens}
            others = {"seconds": config.train.seconds, "dev_bleu": None, "devices": "1 x cpu"}
            return {"dev_loss": found, **counts, **others}

        monkeypatch.setattr(scaling_law, "_RESAMPLES", 20)
        monkeypatch.setattr(ladder, "train_arm", train)
        monkeypatch.setattr(ladder.Climb, "_measure", measure)
        options = {"config": load_config("tiny", START), "workdir": tmp_path} | options
        return gshard_moe.scale(budgets=BUDGETS, target="16s", **options), loss

    return scale


def test_the_ladder_widens_until_each_best_size_is_inside(pretend, caplog):
    result, loss = pretend(0.4)
    assert "take 0:01:22 of training steps, for 9 runs" in caplog.text
    for family, experts in ("dense", 1), ("experts", 8):
        widths = {x["width"] for x in result["points"] if x["experts"] == experts}
        assert len(widths) > 3
        assert all(min(widths) < x[family]["width"] < max(widths) for x in result["budgets"])
    target = result["target"]
    assert target["multiplier"]["interval"][0] > 1 and target["recommended"]["experts"] > 1
    for name in "recommended", "dense":
        config, own = load_config(target[name]["config"]), target[name]
        rung = ladder.Rung(config.model.num_experts, config.model.width)
        assert (*rung, config.train.time) == (own["experts"], own["width"], "16s")
        assert own["loss"]["value"] == pytest.approx(loss(config.model, 16)[1], rel=0.02)
    assert result["notes"] == []


@pytest.mark.parametrize(("own_ratio", "schedule"), [(0.9, "cosine"), (1.1, "wsd")])
def test_the_better_schedule_is_recommended_and_predicted(pretend, own_ratio, schedule):
    config = load_config("tiny", [*START, "train.optimizer.schedule=cosine"])
    result, loss = pretend(0.4, own_ratio=own_ratio, config=config)
    for own in result["target"]["recommended"], result["target"]["dense"]:
        found = load_config(own["config"])
        assert found.train.optimizer.schedule == schedule
        expected = min(own_ratio, 1) * loss(found.model, 16)[1]
        assert own["loss"]["value"] == pytest.approx(expected, rel=0.02)


def test_it_says_when_dense_is_better(pretend):
    result, _ = pretend(0)
    assert result["target"]["multiplier"]["value"] < 1
    assert load_config(result["target"]["recommended"]["config"]).model.num_experts == 1
    assert "Dense is the better choice" in result["notes"][0]


def test_the_shape_of_the_rivals_batch_is_no_gain(pretend, tmp_path):
    dense = dense_baseline(load_config("tiny", [*START, "data={row_length: 64, batch_rows: 16}"]))
    usual, other = pretend(0)[0], pretend(0, dense=dense, workdir=tmp_path / "other")[0]
    assert other["target"]["multiplier"]["value"] == pytest.approx(
        usual["target"]["multiplier"]["value"], rel=0.02
    )


def test_a_size_that_diverges_is_left_out_and_lost_settings_are_written_again(pretend, tmp_path):
    result, _ = pretend(0.4, diverges_at="e8-w48")
    assert result["notes"] == ["e8-w48 is left out, wholly or in part. It diverged."]
    (tmp_path / "ladder.json").unlink()
    assert pretend(0.4)[0] == result


def test_a_ladder_whose_settings_were_lost_may_take_fewer_budgets(pretend, tmp_path):
    pretend(0.4)
    (tmp_path / "ladder.json").unlink()
    result = gshard_moe.scale(load_config("tiny", START), tmp_path, BUDGETS[:2])
    assert [x["budget"] for x in result["points"] if "rsqrt_loss" in x] == [4]


def test_a_dense_config_gets_experts_of_its_flops(pretend):
    config = load_config("tiny", ["model={num_experts: 1, encoder_layers: 1, decoder_layers: 1}"])
    points = pretend(0.4, config=config)[0]["points"]
    assert {x["size"] for x in points if x["width"] == 32} == {active_size(config.model)}


def test_other_chips_need_no_training_and_may_be_too_much_for_the_corpus(pretend, tmp_path):
    pretend(0.4)
    done = in_process("scale", f"--workdir={tmp_path}", "--target=48h", "--topology=h100:8")
    assert "The corpus is the limit" in done.stdout and "too far beyond" in done.stdout
    assert "Ladder" not in done.stderr
    assert json.loads((tmp_path / "scale.json").read_text())["target"]["multiplier"] is None
    config = load_config(tmp_path / "recommended.48h.h100-8.yaml")
    assert gshard_moe.plan(config, "h100:8")["fits"]
    assert (config.train.length, config.data.batch_rows) == ("40 epochs", 8 * 32)


@pytest.mark.parametrize("preset", ["tiny", "multi30k", "opus100", "qwen3_30b_a3b"])
def test_every_width_keeps_the_shape(preset):
    config = load_config(preset)
    model = config.model
    for width in ladder.Ladder(config, config, [], []).widths(1):
        other, growth = at_width(model, width), width / model.width
        assert other.attention.width == pytest.approx(growth * model.attention.width, abs=4)
        assert other.expert_width == pytest.approx(growth * model.expert_width, abs=8)
        assert growth < 1 or 0.6 < other.attention.head_size / model.attention.head_size < 1.6


def test_a_new_ladder_needs_budgets_and_a_dev_set(tmp_path):
    with pytest.raises(UserError, match="needs a --config and --budgets"):
        gshard_moe.scale(load_config("tiny"), tmp_path)
    with pytest.raises(UserError, match="two or more times"):
        gshard_moe.scale(load_config("tiny"), tmp_path, ["2m"])
    with pytest.raises(UserError, match=r"Set data\.dev"):
        gshard_moe.scale(load_config("tiny", ["data.dev=null"]), tmp_path, BUDGETS)
    assert not contents(tmp_path)


SMALL = settings(
    "model={width: 16, hidden: 16, heads: 1, encoder_layers: 1, decoder_layers: 1, moe_every: 1}",
    "train={eval_sentences: 4, optimizer: {warmup_steps: 2}}",
    "decode={max_length: 3, beam_size: 1}",
)
FLAGS = ["--config=tiny", "--budgets=0.2s,0.4s", "--num_experts=4", *SMALL]


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    """On a real Dask cluster, and with one width each, as compiling takes most of the time."""
    folder, cluster = tmp_path_factory.mktemp("scale"), Cluster(tmp_path_factory.mktemp("dask"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ladder.Ladder, "widths", lambda *_: [16])
        try:
            cluster.add_worker()
            flags = f"--workdir={folder}", f"--scheduler={cluster.address}", "--json"
            yield folder, json.loads(in_process("scale", *FLAGS, *flags).stdout)
        finally:
            cluster.close()


@pytest.mark.slow
def test_one_run_serves_all_budgets(scaled):
    folder, result = scaled
    short, long = (x for x in result["points"] if x["experts"] == 4)
    run = Record.open(folder / "e4-w16")
    assert 0 < run.starts[1].from_step < short["steps"] < long["steps"] == run.config.train.steps
    assert long["dev_loss"] == run.metrics()[-1]["dev_loss"] and long["decoding_speed"] > 0
    assert len({path.read_bytes() for path in folder.glob("*/sentencepiece.model")}) == 1
    [best] = (x for x in result["points"] if "rsqrt_loss" in x)
    [repeat] = (Record.open(path).metrics()[-1] for path in folder.glob("*-w16-rsqrt-*"))
    assert (repeat["step"], repeat["tokens_seen"]) == (best["steps"], best["tokens"])
    assert repeat["dev_loss"] == best["rsqrt_loss"] != best["dev_loss"]
    rows = list(csv.DictReader((folder / "tables/ladder.csv").read_text().splitlines()))
    assert sorted(int(x["tokens"]) for x in rows) == sorted(x["tokens"] for x in result["points"])


@pytest.mark.slow
def test_it_resumes_and_takes_a_longer_budget(scaled, tmp_path):
    folder = shutil.copytree(scaled[0], tmp_path / "moved")
    before = contents(folder / "dense-w16")
    (path := folder / "e4-w16/points.json").write_text(json.dumps(json.loads(path.read_text())[:1]))
    (folder / f"e4-w16/checkpoints/{scaled[1]['points'][-1]['steps']}/scores.json").unlink()
    result = gshard_moe.scale(None, folder)
    assert contents(folder / "dense-w16") == before
    found, first = ([x["dev_loss"] for x in own["points"]] for own in (result, scaled[1]))
    assert found == pytest.approx(first)
    result = gshard_moe.scale(None, folder, ["1s"])
    assert [x["budget"] for x in result["points"]] == [0.2, 0.4, 1] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--budgets=2,4", "Bad --budgets"),
        ("--budgets=0.1s,0.4s", "already past 0.1s"),
        ("--target=soon", "Bad --target"),
        ("--topology=h101:8", "Unknown chip"),
        ("--set=model.dropout=0.3", "other values of model.dropout"),
        ("--dense=tiny", "without experts"),
    ],
)
def test_mistakes_change_nothing(scaled, refusal, flag, words):
    before = contents(scaled[0])
    assert words in refusal("scale", f"--workdir={scaled[0]}", *FLAGS, flag)
    assert contents(scaled[0]) == before
