import csv
import json
import shutil

import pytest

import gshard_moe
from tests.released.observe import FIRST
from tests.stored import call, in_process


@pytest.fixture
def other(run_copy, tmp_path):
    return shutil.copytree(run_copy, tmp_path / "other")


def edit_config(folder, *overrides):
    config = gshard_moe.load_config(folder / "config.yaml", overrides)
    (folder / "config.yaml").write_text(gshard_moe.config.to_yaml(config))


def test_gains_are_of_the_second_over_the_first(run_copy, other, capsys):
    early = run_copy / "checkpoints/200"
    found = json.loads(in_process("compare", early, "--split", "dev", other, "--json").stdout)
    a, b = found["runs"]
    assert (a["step"], b["step"], found["name"]) == (200, 600, "dev")
    assert found["gain"] == pytest.approx(b["mean_bleu"] - a["mean_bleu"]) and found["gain"] > 0
    for scores in found, *b["groups"].values(), *b["directions"].values():
        assert scores["interval"][0] < scores["gain"] < scores["interval"][1]

    call("compare", other, run_copy, "--step=latest,200", "--split=dev")
    shown = capsys.readouterr()
    [row] = [line.split()[2:] for line in shown.out.splitlines() if "mean, all" in line]
    low, high = found["interval"]
    expected = f"{b['mean_bleu']:.2f} {a['mean_bleu']:.2f} {-found['gain']:+.2f}"
    assert " ".join(row) == f"{expected} {-high:+.2f} to {-low:+.2f}"
    assert "Translating" not in shown.err


def test_any_number_of_runs_and_their_tables(run_copy, other, tmp_path):
    runs = run_copy / "checkpoints/200", other, run_copy / "checkpoints/400"
    found = json.loads(in_process("compare", *runs, "--json").stdout)
    assert [run["step"] for run in found["runs"]] == [200, 600, 400]
    pair = gshard_moe.compare(runs[0], runs[2])
    assert all(found["runs"][2][key] == pair[key] for key in ("gain", "interval"))

    assert "C is " in in_process("compare", *runs, f"--output={tmp_path}/t").stdout
    heading, *_, mean = csv.reader((tmp_path / "t/gains.test.csv").read_text().splitlines())
    assert (heading[6], mean[0], len(mean)) == ("C", "mean, all", 10)
    expected = [found["runs"][2]["mean_bleu"], pair["gain"], *pair["interval"]]
    assert list(map(float, mean[6:])) == pytest.approx(expected, abs=0.006)
    assert f"C & {expected[0]:.2f}" in (tmp_path / "t/means.test.tex").read_text()


def test_other_decoding_is_compared_with_a_warning(run_copy, other, caplog):
    edit_config(other, "decode.max_length=1")
    assert gshard_moe.compare(run_copy, other)["interval"][1] < 0
    assert "decode.max_length is None in A and 1 in B" in caplog.text
    assert "the same weights" in caplog.text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("data.test=[{path: cldr, split: dev}]", "hold different text for de-en, fr-en"),
        ("data.test=[{path: cldr, name: news}]", "test in A, and news in B"),
        ("data.directions=de-en", "--set data.directions='[de-en]'"),
        ("eval.tokenizers.en=char", "13a and char"),
    ],
)
def test_different_test_sets_are_refused(run_copy, other, refusal, change, words):
    edit_config(other, change)
    assert words in refusal("compare", run_copy, other)
    assert not (run_copy / "eval").exists()


def test_directions_that_both_have_can_be_compared(run_copy, other):
    edit_config(other, "data.directions=de-en")
    found = gshard_moe.compare(run_copy, other, overrides=["data.directions=[de-en]"])
    assert list(found["runs"][0]["directions"]) == ["de-en"] and found["interval"] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "RUN_A RUN_B; got 1"),
        (["b", "c", "--step=1,2"], "one for each run"),
        (["nowhere"], "nowhere holds no run"),
        (["b", "--step=all"], "one for each run"),
        (["b", "--step=1,2,3"], "one for each run"),
        (["b", "--step=7"], "200, 400, 600"),
        (["b", "--workdir=c"], "Unknown flag --workdir"),
        ([FIRST / "adafactor"], "holds a language model"),
    ],
)
def test_mistakes(trained, refusal, arguments, words):
    assert words in refusal("compare", trained, *arguments)
