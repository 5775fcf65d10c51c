import json
import os
import subprocess

import numpy as np
import pytest

from gshard_moe import Translator
from gshard_moe.config import Direction
from gshard_moe.evaluation.expert_load import expert_load
from tests.commands import argv, command
from tests.stored import call

LINES = ["vor 12 Tagen", "", "3 Meter", "vor 12 Tagen. " * 12]


@pytest.mark.slow
def test_a_failed_translation_leaves_the_earlier_file(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # or the limit would cut a .pyc short
    (output := tmp_path / "out").write_text("earlier\n")
    program = argv("translate", f"--workdir={trained}", f"--output={output}")
    limited = ["prlimit", "--fsize=4096", *program]
    done = subprocess.run(limited, input="\n" * 5000, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == f"Error: Cannot write {output}: File too large. It is left as it was.\n"
    assert os.listdir(tmp_path) == ["out"] and output.read_text() == "earlier\n"


def test_routes_are_the_choices_that_the_routers_count(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "in").write_text("\n".join(LINES))
    call("translate", f"--workdir={trained}", "--input=~/in", "--output=~/out", "--routes=~/routes")
    found = [json.loads(line) for line in (tmp_path / "routes").read_text().splitlines()]
    assert [line["translation"] for line in found] == (tmp_path / "out").read_text().splitlines()
    assert [line["line"] for line in found] == [1, 2, 3, 4] and not found[1]["source"]
    for line, text in zip(found, LINES, strict=True):
        pieces = "".join(token["token"] for token in line["source"])
        assert pieces.replace("</s>", "").replace("▁", " ").strip() == text.strip()
    assert found[0]["target"][0]["token"] == "<en>"

    pairs = [(LINES[i], found[i]["translation"]) for i in (0, 2)]
    loads = expert_load(Translator.load(trained).model, {Direction("de", "en"): pairs})
    for side, layer in {"source": "encoder_2", "target": "decoder_2"}.items():
        tokens = found[0][side] + found[2][side]
        experts = [expert for token in tokens for expert in token["experts"][layer]]
        np.testing.assert_array_equal(np.bincount(experts, minlength=8), loads[side][0, 0])
        assert all(sum(t["weights"][layer]) == pytest.approx(1, abs=1e-3) for t in tokens)


@pytest.mark.slow
def test_a_damaged_checkpoint_takes_one_line_to_explain(run_copy):
    for path in run_copy.glob("checkpoints/600/*/ocdbt.process_0/d/*"):
        os.truncate(path, 9)
    log = command("train", f"--workdir={run_copy}", "--steps=400").stderr
    assert "Checkpoint 600 is damaged" in log and len(log.splitlines()) < 10
