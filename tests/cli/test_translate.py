"""`translate` and `score`, as commands."""

import bz2
import contextlib
import gzip
import json
import lzma
import os
import shlex
import subprocess
import time

import pytest

import gshard_moe
from gshard_moe import Translator
from tests.commands import argv, command, settings
from tests.stored import call, in_process

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


@contextlib.contextmanager
def running(*arguments):
    """`timeout` ends a process that would wait for ever, and with it the test's wait."""
    with subprocess.Popen(["timeout", "300", *argv(*arguments)], **PIPES) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture
def translate(trained, tmp_path, capsys):
    """Returns what the command prints: its results as lines, and its log."""

    def run(lines, *flags, workdir=trained):
        (tmp_path / "in").write_text("".join(f"{line}\n" for line in lines))
        call("translate", f"--workdir={workdir}", f"--input={tmp_path / 'in'}", *flags)
        printed = capsys.readouterr()
        return printed.out.splitlines(), printed.err

    return run


@pytest.mark.slow
def test_an_open_pipe_is_answered_line_by_line(trained, translate):
    lines = ["3 Meter", "", "vor 12 Tagen"]
    expected, _ = translate(lines)
    with running("translate", f"--workdir={trained}") as process:
        for line, translation in zip(lines, expected, strict=True):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == f"{translation}\n"
        assert process.communicate() == ("", None) and process.returncode == 0


@pytest.mark.slow
def test_a_killed_translation_resumes_to_the_same_files(trained, tmp_path):
    text = "".join(f"vor {i} Tagen\n" for i in range(40))
    flags = ["translate", f"--workdir={trained}", "--nbest=2", "--temperature=1.5", "--seed=3"]

    def into(name):
        (tmp_path / name).mkdir(exist_ok=True)
        return [*flags, f"--output={tmp_path / name}/out", f"--routes={tmp_path / name}/routes"]

    def written(name):
        routes = map(json.loads, (tmp_path / name / "routes").read_text().splitlines())
        rows = (row.split("\t") for row in (tmp_path / name / "out").read_text().splitlines())
        return [(r["line"], r["translation"]) for r in routes], [row[::2] for row in rows]

    with subprocess.Popen(argv(*into("killed")), **PIPES) as process:
        print(text[: text.index("vor 15")], end="", file=process.stdin, flush=True)
        deadline = time.monotonic() + 300
        while not any(tmp_path.glob("killed/.*.bookmark")) and time.monotonic() < deadline:
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    assert not (tmp_path / "killed/out").exists()
    assert "after line 15" in command(*into("killed"), input=text).stderr
    command(*into("whole"), input=text)
    routes, rows = written("killed")
    assert (routes, rows) == written("whole") and len(rows) == 80
    assert [number for number, _ in routes] == list(range(1, 41))
    assert sorted(os.listdir(tmp_path / "killed")) == ["out", "routes"]


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("--step=400", "the checkpoint"),
        ("--seed=1", "--seed"),
        ("--nbest=1", "--nbest"),
        ("--source_lang=de", "--source_lang"),
    ],
)
def test_only_the_same_settings_resume(translate, tmp_path, monkeypatch, capsys, flag, name):
    flags = [f"--output={tmp_path / 'out'}", "--keep_symbols"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("gshard_moe.storage.results.Results.finish", lambda _: 1 / 0)
        translate(["1", "2"], *flags)
    assert "The same command resumes after line 2" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        translate(["1", "2", "3"], *flags, flag)
    assert f"differs in {name}." in capsys.readouterr().err
    _, log = translate(["1", "2", "3"], *flags, "--batch_size=2")
    assert "after line 2" in log and (tmp_path / "out").read_text() == "1\n2\n3\n"


def test_wild_samples_can_be_read_as_a_corpus(translate):
    lines, _ = translate(["vor 12 Tagen"] * 60, "--temperature=50")
    text = "".join(lines)
    assert len(lines) == 60 and len(text) > 2000 and min(text) >= " "


def test_lines_keep_their_numbers_across_windows(translate):
    lines = [str(i) for i in range(1, 501)]
    lines[449] = "vor 12 Tagen"
    flags = ["--keep_symbols", "--batch_size=1", "--max_length=1", "--nbest=1"]
    rows, log = translate(lines, *flags)
    assert [row.split("\t")[0] for row in rows] == [str(i) for i in range(1, 501)]
    assert rows[-1] == "500\t0.0000\t500"
    assert "length limit: line 450." in log and "Translating: 500 of 500" in log


def test_flags_against_repetition(translate):
    line = ["vor 1111 Tagen"]
    assert "111" in translate(line)[0][0]
    assert "111" not in translate(line, "--no_repeat_ngram=2")[0][0]
    scores = (translate(line, "--nbest=1", f"--repetition_penalty={p}")[0] for p in (1, 50))
    assert next(scores) != next(scores)


def test_sampling_from_one_token_is_greedy(translate):
    lines = ["vor 12 Tagen", "3 Meter"]
    assert translate(lines, "--top_k=1", "--temperature=9")[0] == translate(lines)[0]
    assert translate(lines, "--top_p=0.001", "--temperature=9")[0] == translate(lines)[0]
    assert translate(lines, "--top_k=50", "--temperature=9")[0] != translate(lines)[0]


@pytest.mark.slow
def test_tags_pivots_and_directions_never_trained(translate, tmp_path):
    sides = {"de": "eins zwei", "en": "one two", "fr": "un deux", "loud": "ONE TWO"}
    for name, words in sides.items():
        (tmp_path / f"t.{name}").write_text(words.replace(" ", "\n"))
    overrides = settings(
        "data.train=['t.{lang}', {files: {de: t.de, en: t.loud}, directions: [de-en], tag: loud}]",
        "data.directions=[de-en, en-fr]",
        "model.dropout=0",
        "model.num_experts=1",
        "data.batch_rows=8",
    )
    in_process("train", "--config=tiny", "--steps=150", *overrides, cwd=tmp_path)

    def german(*flags):
        return translate(["eins", "zwei"], "--source_lang=de", *flags, workdir=run)

    run = tmp_path / "runs/tiny"
    assert german("--target_lang=en") == german("--target_lang=en", "--pivot=en")
    assert german("--target_lang=en") == (["one", "two"], "")
    assert german("--target_lang=en", "--tag=loud") == (["ONE", "TWO"], "")
    assert german("--target_lang=fr", "--pivot=en") == (["un", "deux"], "")
    _, log = german("--target_lang=fr")
    assert log.count("never trained on de-fr") == 1 and "--pivot=en" in log
    scores = [Translator.load(run).score(["eins"], ["ONE"], "en", tag=t) for t in (None, "loud")]
    assert scores[0] < scores[1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tag=bt"], "source tag 'bt'"),
        (["--pivot=sw"], "does not write 'sw'"),
        (["--pivot=en", "--routes=routes"], "one direction"),
        (["--nbest=9"], "beam size"),
        (["--repetition_penalty=0"], "repetition_penalty"),
        (["--input=."], "is a folder"),
    ],
)
def test_mistakes_in_translating(trained, refusal, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    usual = [f"--workdir={trained}", f"--input={os.devnull}", "--output=out"]
    assert words in refusal("translate", *usual, *flags) and not os.listdir()


def test_score_prints_a_number_for_each_pair(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("gshard_moe.decoding.files._SCORED_CHARACTERS", 30)
    sources, targets = ["3 Meter", "", "3 Meter", "1 " * 2000], ["3 meters", "", "today", "1"]
    (tmp_path / "s").write_text("\r\n".join(sources), "utf-16")
    (tmp_path / "t").write_text("\n".join(targets) + "\n")
    call("score", f"--workdir={trained}", f"--source={tmp_path}/s", f"--target={tmp_path}/t")
    printed = capsys.readouterr()
    expected = Translator.load(trained).score(sources, targets)
    assert list(map(float, printed.out.splitlines())) == pytest.approx(expected, abs=1e-3)
    assert "score -inf: line 4." in printed.err


@pytest.mark.parametrize(("text", "words"), [("a\n", "fewer lines"), ("a\nb\nc\n", "more lines")])
def test_score_refuses_unequal_sides(trained, tmp_path, refusal, capsys, text, words):
    (tmp_path / "s").write_text("a\nb\n")
    (tmp_path / "t").write_text(text)
    flags = ["score", f"--workdir={trained}", f"--source={tmp_path}/s"]
    assert "s has 2 lines, but" in refusal(*flags, f"--target={tmp_path}/t")
    with (
        subprocess.Popen(["cat", tmp_path / "t"], stdout=subprocess.PIPE) as writer,
        pytest.raises(SystemExit, match="2"),
    ):
        call(*flags, f"--target=/dev/fd/{writer.stdout.fileno()}")
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "< f >> f",
        "--output=f < f",
        "--routes=f < f",
        "--routes=f --input=/dev/null >> f",
        "--input=f --output=link",
    ],
)
@pytest.mark.slow
def test_no_result_destroys_the_input_or_another_result(trained, tmp_path, line):
    (tmp_path / "f").write_text("1\n")
    (tmp_path / "link").hardlink_to(tmp_path / "f")
    program = f"{shlex.join(argv('translate', f'--workdir={trained}'))} {line}"
    done = subprocess.run(program, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, (tmp_path / "f").read_text()) == (2, "1\n")
    assert "would overwrite" in done.stderr


def test_python_translates_a_file_and_compresses_it_by_its_name(trained, tmp_path):
    (tmp_path / "in").write_text("vor 12 Tagen\n42\n")
    expected = Translator.load(trained).translate(["vor 12 Tagen", "42"])
    for suffix, module in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        gshard_moe.translate_file(trained, tmp_path / "in", output := tmp_path / f"out.{suffix}")
        assert module.decompress(output.read_bytes()).decode().splitlines() == expected
