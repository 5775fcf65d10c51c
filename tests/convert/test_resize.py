import json
import shutil

import numpy as np
import pytest

from gshard_moe import Translator
from gshard_moe.config import DataConfig, Direction
from gshard_moe.convert.resize import _directions_of
from gshard_moe.data.corpus.discovery import narrowed, training_corpus
from gshard_moe.evaluation.expert_load import expert_load
from gshard_moe.runs.claiming import claiming
from gshard_moe.runs.model import TrainedModel
from tests.commands import settings
from tests.stored import call, contents, in_process, log_probabilities, weights

LAYERS = {"source": "encoder", "target": "decoder"}


def resize(source, output, experts, *flags):
    call("resize", f"--workdir={source}", f"--output={output}", f"--num_experts={experts}", *flags)
    return output


@pytest.mark.slow
def test_growing_to_a_multiple_keeps_most_outputs_and_can_be_pruned_again(trained, tmp_path):
    grown = resize(trained, tmp_path / "grown", 24)
    old, new = log_probabilities(trained), log_probabilities(grown)
    assert np.median(np.abs(new - old).max(1)) < 0.2
    again = log_probabilities(resize(grown, tmp_path / "again", 16))
    assert all((found.argmax(1) == old.argmax(1)).mean() > 0.95 for found in (new, again))


@pytest.mark.slow
@pytest.mark.eight_devices
def test_pruning_keeps_the_experts_that_the_languages_use(trained, tmp_path):
    pairs = {"de": ("Montag, 1. Mai", "Monday, May 1"), "fr": ("77 777 euros", "77777 euros")}
    for language, pair in pairs.items():  # unlike texts, so that their experts differ
        for side, text in zip((language, "en"), pair, strict=True):
            (tmp_path / f"{language}-en.{side}").write_text(text)
    model, before = TrainedModel.load(trained), contents(trained)
    loads = expert_load(model, {Direction(name, "en"): [pair] for name, pair in pairs.items()})

    def busiest(load_E):
        return np.sort(np.argsort(-load_E, kind="stable")[:4]).tolist()

    texts = settings(f"data.train={tmp_path}/{{pair}}.{{lang}}", "data.test=cldr")
    pruned = resize(trained, tmp_path / "pruned", 4, "--keep_langs=fr", *texts)
    assert contents(trained) == before
    assert any(busiest(de[0]) != busiest(fr[0]) for de, fr in loads.values())
    old, new = weights(trained), weights(pruned)
    for side, stack in LAYERS.items():
        layer = f"{stack}.repeats.0.blocks.1.feed_forward"
        for name, axis in ("wg", 2), ("wi", 1), ("wo", 1):
            expected = old.pop(f"{layer}.{name}").take(busiest(loads[side][1, 0]), axis)
            np.testing.assert_array_equal(new.pop(f"{layer}.{name}"), expected)
    np.testing.assert_equal(new, old)
    scores = json.loads(in_process("eval", f"--workdir={pruned}", "--json").stdout)
    assert list(scores["directions"]) == ["fr-en"]


@pytest.mark.parametrize(
    ("languages", "expected"),
    [("de", "de-en en-de"), ("de en", "de-en en-de"), ("de fr", "de-en en-de fr-en")],
)
def test_languages_stand_for_directions(languages, expected):
    trained = [Direction.parse(name) for name in ("de-en", "en-de", "fr-en", "cs-en")]
    assert " ".join(map(str, _directions_of(languages.split(), trained))) == expected


def test_export_averages_and_stands_alone(run_copy, tmp_path):
    call("export", f"--workdir={run_copy}", f"--output={tmp_path / 'a'}", "--average_last=2")
    last, other = weights(run_copy), weights(run_copy, 400)
    run_copy.rename(tmp_path / "gone")
    np.testing.assert_equal(weights(tmp_path / "a"), {k: (last[k] + other[k]) / 2 for k in last})
    assert not list((tmp_path / "a").rglob("optimizer"))
    assert json.loads((tmp_path / "a/run.json").read_text())["origin"]["steps"] == [400, 600]
    assert Translator.load(tmp_path / "a").translate(["vor 12 Tagen"])[0].endswith(" days ago")


def test_an_export_that_was_cut_short_can_be_repeated(trained, tmp_path, refusal):
    flags = f"--workdir={trained}", f"--output={tmp_path}", "--step=200"
    call("export", *flags)
    assert "already holds a run" in refusal("export", *flags)
    (tmp_path / "config.yaml").unlink()
    assert "half written" in refusal("train", "--config=tiny", f"--workdir={tmp_path}")
    call("export", *flags)
    np.testing.assert_equal(weights(tmp_path), weights(trained, 200))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["resize"], "--num_experts is required"),
        (["resize", "--num_experts=8"], "already has 8"),
        (["resize", "--num_experts=1"], "at least 2"),
        (["resize", "--num_experts=20"], "Take 16 or 24"),
        (["resize", "--num_experts=16", "--keep_langs=de"], "is for pruning"),
        (["resize", "--num_experts=4", "--keep_langs=de,sw"], "no language 'sw'"),
        (["resize", "--num_experts=4", "--set=model.width=64"], "model.width is 32 there"),
        (["resize", "--num_experts=4", "--set=data.train=gone.{lang}"], "gone.de"),
        (["export", "--average_last=3", "--step=400"], "Cannot average 3"),
        (["export", "--step=all"], "one step"),
    ],
)
def test_mistakes_write_nothing(trained, tmp_path, refusal, flags, words):
    assert words in refusal(*flags, f"--workdir={trained}", f"--output={tmp_path / 'new'}")
    assert not (tmp_path / "new").exists()


def test_the_source_is_never_the_output(trained, refusal):
    flags = f"--workdir={trained}", f"--output={trained}"
    assert "already holds a run" in refusal("resize", *flags, "--num_experts=16")


def test_sources_without_the_kept_languages_are_left_out(tmp_path):
    for name in "a.de", "a.en", "b.fr", "b.en":
        (tmp_path / name).write_text("text\n")
    first, second = (f"{tmp_path}/{name}.{{lang}}" for name in "ab")
    data = DataConfig(directions=["xx-en"], train=[first, second], dev=first)
    french = narrowed(data, [Direction("fr", "en")])
    assert [str(bitext.direction) for bitext in training_corpus(french)] == ["fr-en"]
    assert not french.dev


@pytest.mark.parametrize("noted", [True, False])  # the releases did not note the previous save
def test_only_neighbours_are_averaged(run_copy, tmp_path, refusal, noted):
    shutil.rmtree(run_copy / "checkpoints/400")  # as if 200 had been kept for being the best
    if not noted:
        path = run_copy / "checkpoints/600/info/metadata"
        path.write_text(path.read_text().replace('"previous"', '"other"'))
    flags = f"--workdir={run_copy}", f"--output={tmp_path / 'out'}", "--average_last=2"
    assert "has 1 in a row" in refusal("export", *flags)


def test_a_second_export_to_one_folder_is_refused(trained, tmp_path, refusal):
    with claiming(tmp_path / "out"):
        flags = f"--workdir={trained}", f"--output={tmp_path / 'out'}"
        assert "Another process is using" in refusal("export", *flags)
        assert (tmp_path / "out").exists()
