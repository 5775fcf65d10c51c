"""What `check` says about a corpus, and what `clean` makes of it."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from etils import epath

import gshard_moe
from gshard_moe.cli import main
from gshard_moe.data.corpus.discovery import training_corpus
from tests.commands import metrics
from tests.data.samples import ENGLISH, GERMAN, PAIRS, table, text

FAULTS = {
    "duplicates": PAIRS[0],
    "empty": ("", "Nothing stands beside me."),
    "too_long": ("Das ist sehr" + " sehr" * 150 + " lang.", "That is long."),
    "copies": ("Tom & Maria", "Tom & Maria"),
    "wrong_script": ("Да.", "Yes."),
    "markup": ("<br/>", "A break."),
    "wrong_language": ("Nous sommes allés à la plage avec les enfants hier soir.", "We went."),
    "leaked": ("Das Wetter ist heute schön.", "The weather is fine today."),
}


@pytest.fixture
def config(tmp_path):
    def config(**data):
        data = {"directions": ["de-en"], "dev": None, "test": None, "row_length": 128} | data
        tree = {"extends": "tiny", "data": data, "train": {"steps": 1}}  # as the text is short
        (path := tmp_path / "my.yaml").write_text(json.dumps(tree))
        return path

    return config


@pytest.fixture
def faulty(write, config):
    """The header is line 1, a bad row line 2, and the faults start at line 9."""
    write("c.tsv", table([("de", "en"), ("a", "b", "c"), *PAIRS, *FAULTS.values()]))
    write("dev.de", "Gut.\nSchönes Wetter!\n"), write("dev.en", f"Fine.\n{FAULTS['leaked'][1]}\n")
    return config(train={"path": "c.tsv", "bad_rows": "skip", "weight": 2}, dev="dev.{lang}")


def check(path):
    return gshard_moe.check(gshard_moe.load_config(path))


def test_every_finding_has_its_file_and_line(faulty, tmp_path, capsys):
    main(["check", f"--config={faulty}", "--json"])
    summary = json.loads(capsys.readouterr().out)
    examples = summary["directions"]["de-en"]["examples"]
    [leak] = examples["dev_leaked"]
    assert (leak["file"], leak["line"]) == (f"{tmp_path}/dev.en", 2)
    examples["leaked"] = [leak["in_training"]]
    main(["check", f"--config={faulty}"])
    shown = capsys.readouterr().out
    for line, kind in enumerate(FAULTS, 9):
        assert (f"{tmp_path}/c.tsv", line) in [(e["file"], e["line"]) for e in examples[kind]], kind
        assert f"c.tsv, line {line}" in shown
    assert [row["line"] for row in summary["sources"][0]["examples"]["bad_rows"]] == [2]
    assert "skipped 1 bad row" in shown


def test_a_small_source_is_warned_of_on_its_own(write, config):
    many = [(f"{de} {i}", f"{en} {i}") for i in range(15) for de, en in PAIRS]
    write("large.tsv", table([("de", "en"), *many]))
    write("news.tsv", table([("de", "en"), PAIRS[0], FAULTS["too_long"]]))
    summary = check(config(train=["large.tsv", "news.tsv"]))
    assert [source["too_long"] for source in summary["sources"]] == [0, 1]
    [warning] = summary["warnings"]
    assert "news.tsv: 1 of 2 pairs are longer" in warning and "news.tsv, line 3" in warning


def test_swapped_sides_in_one_script(write, config):
    write("c.de", text(GERMAN)), write("c.en", text(ENGLISH))
    assert check(config(train="c.{lang}"))["warnings"] == []
    warnings = check(config(train={"files": {"de": "c.en", "en": "c.de"}}))["warnings"]
    assert any("mostly German" in own and "sides swapped" in own for own in warnings)
    unknown = config(train={"files": {"bar": "c.de", "en": "c.en"}}, directions=["bar-en"])
    assert check(unknown)["warnings"] == []  # Bavarian, which the identifier would call German


@pytest.mark.parametrize(
    ("old", "new", "mark"),
    [
        ("ea", "e@@ a", "`@@ `"),
        (" ", " ▁", "`▁`"),
        ("We will", "We &apos;ll", "`&apos;`"),
        (".", " .", "a space before the full stop"),
    ],
)
def test_tokenised_text(write, config, old, new, mark):
    write("c.de", text(GERMAN)), write("c.en", text(ENGLISH))
    write("t.de", text(GERMAN)), write("t.en", text(ENGLISH).replace(old, new))
    for data in {"train": "t.{lang}"}, {"train": "c.{lang}", "test": "t.{lang}"}:
        warnings = check(config(**data))["warnings"]
        assert any(f"t.en looks tokenised: it has {mark}" in own for own in warnings)


@pytest.mark.parametrize("preset", [pytest.param("quickstart", marks=pytest.mark.slow), "tiny"])
def test_a_first_run_has_no_warning(preset):
    assert check(preset)["warnings"] == []


def kept(folder):
    [bitext] = training_corpus(gshard_moe.load_config(folder / "config.yaml").data)
    return list(bitext.lines())


def test_clean_lists_what_it_removes_and_the_rest_trains(faulty, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    main(["clean", f"--config={faulty}", f"--output={tmp_path / 'out'}"])
    folder = Path(shutil.move(tmp_path / "out", tmp_path / "moved"))
    assert {path: path.read_bytes() for path in before} == before
    assert kept(folder) == PAIRS
    bad, *removed = map(json.loads, (folder / "removed.jsonl").read_text().splitlines())
    assert (bad["line"], bad["reasons"]) == (2, ["bad_row"])
    for line, (entry, (kind, pair)) in enumerate(zip(removed, FAULTS.items(), strict=True), 9):
        assert (entry["line"], entry["source"], entry["target"]) == (line, *pair)
        assert kind in entry["reasons"]
    assert check(folder / "config.yaml")["warnings"] == []
    cleaned = gshard_moe.load_config(folder / "config.yaml", ["train.steps=2"])
    assert cleaned.data.train[0].weight == 2
    gshard_moe.train(cleaned, tmp_path / "run")
    assert metrics(tmp_path / "run")[-1]["step"] == 2


def test_the_user_picks_the_kinds(faulty, tmp_path, refusal, capsys):
    flags = ["clean", f"--config={faulty}", f"--output={tmp_path / 'out'}"]
    assert "duplicates" in refusal(*flags, "--remove=duplicate")
    main([*flags, "--remove=duplicates, leaked"])
    assert "Kept 12 and removed 2" in capsys.readouterr().out
    assert kept(tmp_path / "out") == [*PAIRS, *list(FAULTS.values())[1:-1]]
    assert "new or empty folder" in refusal(*flags)


def test_clean_never_leaves_a_direction_empty(write, config, tmp_path, refusal):
    write("c.tsv", table([("de", "en"), *PAIRS]))
    flags = [f"--config={config(train='c.tsv', dev='c.tsv')}", f"--output={tmp_path / 'out'}"]
    assert "Nothing of de-en would be left (6 leaked)" in refusal("clean", *flags)
    assert not (tmp_path / "out").exists()


def test_clean_serves_a_language_model(write, config, tmp_path):
    write("c.en", text([*ENGLISH, ENGLISH[0]]))
    path = config(train="c.en", directions=["en"])
    loaded = gshard_moe.load_config(path, ["model.encoder_layers=0"])
    assert gshard_moe.clean(loaded, tmp_path / "out")["removed"] == 1
    assert [line[1] for line in kept(tmp_path / "out")] == ENGLISH


# Runs a command, and sends it a signal just after the function that it is given has returned.
KILLED = """
import importlib, os, sys
from gshard_moe.cli import main

module, name, number = importlib.import_module(sys.argv[1]), sys.argv[2], int(sys.argv[3])
function = getattr(module, name)
setattr(module, name, lambda *arguments: (function(*arguments), os.kill(os.getpid(), number)))
main(sys.argv[4:])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "after", "number"),
    [
        ("new folder", "gshard_moe.preparation.clean._join", signal.SIGTERM),
        ("empty folder", "gshard_moe.preparation.clean._join", signal.SIGKILL),
        ("bucket", "gshard_moe.preparation.clean._join", signal.SIGKILL),
    ],
)
def test_clean_can_be_repeated_after_being_killed(faulty, tmp_path, request, place, after, number):
    output = epath.Path(
        request.getfixturevalue("bucket") if place == "bucket" else tmp_path / "out"
    )
    if place == "empty folder":
        output.mkdir()
    flags = ["clean", f"--config={faulty}", f"--output={output}"]
    program = [sys.executable, "-c", KILLED, *after.rsplit(".", 1), str(int(number))]
    killed = subprocess.run([*program, *flags], capture_output=True, text=True, timeout=300)
    assert killed.returncode in (-number, 128 + number), killed.stderr
    if place != "bucket":
        assert not (output / "config.yaml").exists()

    main(flags)
    names = {path.name for path in output.iterdir()}
    assert names == {"config.yaml", "removed.jsonl", "repaired.jsonl", "source-1"}
    assert (output / "source-1/train.de-en.de").read_text() == text(GERMAN)
    assert (output / "source-1/train.de-en.en").read_text() == text(ENGLISH)
    assert not list(tmp_path.glob(".*.partial"))
