"""The manual's code runs as a reader would run it, and its API reference is up to date."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from gshard_moe import load_config
from gshard_moe.data.corpus.discovery import held_out_corpus, training_corpus
from tests.commands import metrics
from tests.compiling import as_for_users
from tests.stored import call

DOCS = Path(__file__).parents[1] / "docs"
# A file of this name stands in for the preset, to make the tutorial's run short.
SHORTER_PRESET = """
extends: multi30k
model: {width: 16, hidden: 16, encoder_layers: 1, decoder_layers: 1, moe_every: 1, dtype: float32}
data: {vocab: {size: 400}}
train: {steps: 4, eval_every: 4, optimizer: {name: adamw}}
decode: {max_length: 2}
"""


def code_in(page, language):
    blocks = re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return "\n".join(blocks)


def run_python(page, folder, env=None):
    """In a new process, whose arguments are not ours to parse."""
    program = [sys.executable, "-c", code_in(page, "python"), "--a_notebooks_own_flag"]
    return subprocess.check_output(program, cwd=folder, env=env, text=True, timeout=600)


@pytest.mark.slow
def test_the_python_guide(tmp_path):
    shown = run_python("python.md", tmp_path, as_for_users())
    assert re.findall(r"^(\d+) \d", shown, re.MULTILINE) == ["10", "20", "30", "40", "50"]
    *earlier, last = metrics(tmp_path / "runs/a")
    assert last["loss"] < 3 <= earlier[-1]["loss"] and last["step"] > 50
    assert len(metrics(tmp_path / "runs/b")) == 20


@pytest.mark.slow
def test_the_guide_to_extending(tmp_path):
    assert run_python("extending.md", tmp_path) == "['cat']\n0.0\n"
    last = metrics(tmp_path / "runs/mine")[-1]
    assert last["size"] > 0 and last["max_load"] == 8


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("corpus").mkdir()
    data = load_config("tiny").data
    splits = {split: held_out_corpus(data, split, []) for split in ("dev", "test")}
    for split, bitexts in {"train": training_corpus(data), **splits}.items():
        for bitext in bitexts:
            pairs = [pair for pair in bitext.lines() if split == "train" or len(pair[0]) < 13]
            for language, side in zip(bitext.direction, zip(*pairs, strict=True), strict=True):
                Path(f"corpus/{split}.{bitext.direction}.{language}").write_text("\n".join(side))
    assert set(code_in("tutorial.md", "text").split()) == set(map(str, Path().glob("corpus/*")))
    Path("multi30k").write_text(SHORTER_PRESET)
    Path("my.yaml").write_text(code_in("tutorial.md", "yaml"))

    for line in filter(None, code_in("tutorial.md", "sh").splitlines()):
        call(*shlex.split(line)[1:])
    assert "BLEU nrefs:1" in capsys.readouterr().out
    assert Path("english.txt").read_text() == Path("runs/mine/eval/4/test/de.en.txt").read_text()


def test_the_api_reference_is_up_to_date():
    expected = runpy.run_path(str(DOCS / "make_api.py"))["page"]()
    assert (DOCS / "api.md").read_text() == expected, "Run: python docs/make_api.py"
