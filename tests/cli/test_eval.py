import json
import subprocess
import sys
from pathlib import Path

import pytest
import sacrebleu

from gshard_moe.config import load_config
from gshard_moe.data.corpus.finding import held_out_corpus
from tests.commands import command, metrics
from tests.compiling import as_for_users

ROOT = Path(__file__).parents[2]


def test_all_checkpoints_of_a_moved_run_score_as_in_training(run_copy):
    flags = f"--workdir={run_copy}", "--step=all", "--split=dev", "--json"
    done = command("eval", *flags, env=as_for_users())
    found = json.loads(done.stdout)
    during = {line["step"]: line["dev_bleu"] for line in metrics(run_copy) if "dev_bleu" in line}
    assert {summary["step"]: summary["mean_bleu"] for summary in found} == during
    for bitext in held_out_corpus(load_config("tiny").data, "dev", []):
        entry = found[-1]["directions"][str(bitext.direction)]
        hypotheses = Path(entry["hypotheses"]).read_text().splitlines()
        references = [[line[1] for line in bitext.lines()]]
        assert entry["bleu"] == sacrebleu.corpus_bleu(hypotheses, references).score
        assert entry["chrf"] == sacrebleu.corpus_chrf(hypotheses, references).score
        assert entry["sentences"] == len(hypotheses) == 40


def test_other_test_files_are_scored_whole_and_shown_as_text(run_copy, tmp_path):
    (tmp_path / "t.de").write_text("vor 12 Tagen\n\n")
    (tmp_path / "t.en").write_text("12 days ago\n[/bold]\x1b[2J\n")
    flags = [f"--workdir={run_copy}", "--set=data.test=t.{lang}", "--step=best"]
    shown = subprocess.check_output(
        [sys.executable, ROOT / "eval.py", *flags], cwd=tmp_path, text=True
    )
    assert all(word in shown for word in ("de-en", "chrF", "high", "tok:13a", r"[/bold]\x1b[2J"))
    [saved] = run_copy.glob("eval/*/test-*/de.en.txt")
    assert saved.read_text().count("\n") == 2


def test_translate_writes_nbest_to_a_file(trained, tmp_path):
    (tmp_path / "in").write_text("vor 12 Tagen\n\n")
    command(
        "translate", f"--workdir={trained}", "--input=in", "--output=out", "--nbest=2", cwd=tmp_path
    )
    rows = [line.split("\t") for line in (tmp_path / "out").read_text().splitlines()]
    assert [row[0] for row in rows] == ["1", "1", "2"] and float(rows[0][1]) > float(rows[1][1])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["eval", "--step=7"], "200, 400, 600"),
        (["eval", "--split=train"], "dev or test"),
        (["eval", "--set=model.width=64"], "model.width is 32 there"),
        (["eval", "--workdir=nowhere"], "holds no run"),
        (["translate", "--input=nothing"], "No file nothing"),
        (["translate", f"--input={__file__}", f"--output={__file__}"], "overwrite the input"),
        (["translate", "--target_lang=de"], "does not write 'de'"),
    ],
)
def test_mistakes(trained, refusal, flags, words):
    assert words in refusal(flags[0], f"--workdir={trained}", *flags[1:])
