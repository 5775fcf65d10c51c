import json
import subprocess
import sys
from pathlib import Path

import pytest
import sacrebleu

from gshard_moe.config import load_config
from gshard_moe.data.corpus.discovery import held_out_corpus
from tests.commands import command, metrics
from tests.compiling import as_for_users
from tests.stored import call, in_process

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
        assert entry["chrfpp"] == sacrebleu.corpus_chrf(hypotheses, references, word_order=2).score
        assert entry["sentences"] == len(hypotheses) == 40


def test_other_test_files_are_scored_whole_and_shown_as_text(run_copy, tmp_path):
    (tmp_path / "t.de").write_text("vor 12 Tagen\n\n")
    (tmp_path / "t.en").write_text("12 days ago\n[/bold]\x1b[2J\n")
    flags = [f"--workdir={run_copy}", "--set=data.test=t.{lang}", "--step=best"]
    shown = subprocess.check_output(
        [sys.executable, ROOT / "eval.py", *flags], cwd=tmp_path, text=True
    )
    assert all(word in shown for word in ("de-en", "chrF++", "tok:13a", r"[/bold]\x1b[2J"))
    assert "tier" not in shown and "high" not in shown
    [saved] = run_copy.glob("eval/*/test-*/de.en.txt")
    assert saved.read_text().count("\n") == 2


def test_blank_references_are_scored_and_located(run_copy, tmp_path, capsys):
    (tmp_path / "t.de").write_text("vor 12 Tagen\nvor 3 Tagen\nvor 5 Tagen\nvor 7 Tagen\n")
    (tmp_path / "t.en").write_text("12 days ago\n\n5 days ago\n\n")
    call("eval", f"--workdir={run_copy}", f"--set=data.test={tmp_path}/t.{{lang}}")
    shown = capsys.readouterr().out
    assert (
        f"de-en has a blank reference for 2 of 4 sentences: {tmp_path}/t.en, lines 2, 4." in shown
    )
    [saved] = run_copy.glob("eval/*/test-*/scores.json")
    entry = json.loads(saved.read_text())["directions"]["de-en"]
    places = [{"file": f"{tmp_path}/t.en", "line": line} for line in (2, 4)]
    assert (entry["sentences"], entry["blank_references"]) == (4, {"count": 2, "places": places})


def test_all_steps_make_one_table(run_copy, capsys):
    model = run_copy / "sentencepiece.model"
    call("eval", f"--workdir={run_copy}", "--step=all", f"--spbleu_model={model}")
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    [heading] = [line for line in lines if "chrF" in line]
    rows = [dict(zip(heading, line, strict=False)) for line in lines if line[:1] == ["test"]]
    assert [row["step"] for row in rows] == ["200", "400", "600"]
    for row in rows:
        saved = json.loads((run_copy / "eval" / row["step"] / "test/scores.json").read_text())
        for column, key in ("BLEU", "bleu"), ("chrF++", "chrfpp"), ("spBLEU", "spbleu"):
            assert row[column] == f"{saved[f'mean_{key}']:.2f}"


def test_an_untrained_direction_is_zero_shot(run_copy, capsys):
    call("eval", f"--workdir={run_copy}")
    assert "mean, into English" not in capsys.readouterr().out  # it would repeat the mean of all
    info = json.loads((run_copy / "run.json").read_text())
    del info["directions"]["fr-en"]
    info["directions"]["fr-de"] = 1  # so that French is still a source
    (run_copy / "run.json").write_text(json.dumps(info))
    call("eval", f"--workdir={run_copy}")
    shown = capsys.readouterr().out
    assert "mean, into English" in shown and "mean, zero-shot" in shown


def test_translate_writes_nbest_to_a_file(trained, tmp_path):
    (tmp_path / "in").write_text("vor 12 Tagen\n\n")
    in_process(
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
        (["eval", "--watch", "--step=best"], "Leave out --step"),
        (["eval", "--watch", "--split=train"], "dev or test"),
        (["eval", "--watch", f"--workdir={__file__}"], "is a file"),
        (["eval", "--spbleu_model=flores200"], "No file"),
        (["eval", f"--spbleu_model={__file__}"], "is not a SentencePiece model"),
        (["translate", "--input=nothing"], "No file nothing"),
        (["translate", f"--input={__file__}", f"--output={__file__}"], "overwrite the input"),
        (["translate", "--target_lang=de"], "does not write 'de'"),
    ],
)
def test_mistakes(trained, refusal, flags, words):
    assert words in refusal(flags[0], f"--workdir={trained}", *flags[1:])
