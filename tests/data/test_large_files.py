"""A file that is cut among workers, or a corpus in several files, reads as one file does."""

import gzip
import io
import json

import pyarrow.parquet
import pytest

from gshard_moe.config import DataConfig
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.data.files import archives
from gshard_moe.errors import UserError
from tests.data.samples import report, table, text

PAIRS = [(f"Zeile {i} für dich" + " und" * (i % 7), f'Line {i}, "yours".') for i in range(600)]
GERMAN, ENGLISH = map(list, zip(*PAIRS, strict=True))


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(archives, "PIECE_BYTES", 4096)
    monkeypatch.setattr(archives, "_HEAD_SHARE", 8)


def bitext(source):
    [found] = training_corpus(DataConfig(train=source, directions="de-en"))
    return found


def jsonl(pairs):
    return text(json.dumps({"de": de, "en": en}) for de, en in pairs)


def parquet(pairs):
    rows = pyarrow.Table.from_pylist([{"de": de, "en": en} for de, en in pairs])
    pyarrow.parquet.write_table(rows, file := io.BytesIO(), row_group_size=50)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "first_line"),
    [
        ("t.tsv", "\ufeffMy corpus\n" + table([("de", "en"), *PAIRS]).replace("\n", "\r\n"), 3),
        ("t.jsonl", jsonl(PAIRS).rstrip(), 1),
        ("t.parquet", parquet(PAIRS), 1),
    ],
    ids=lambda value: str(value)[:9],
)
def test_each_row_is_read_once_and_keeps_its_line(write, name, content, first_line):
    found = bitext(write(name, content))
    assert list(found.lines()) == PAIRS and len(found.files[0].pieces) > 2
    lines = [found.files[1].place(i)["line"] for i in range(0, 600, 13)]
    assert lines == list(range(first_line, 600 + first_line, 13))


@pytest.mark.parametrize("length", [4090, 4094, 4095, 4096, 9000])
def test_a_line_may_end_anywhere_around_a_cut(write, length):
    german = ["a", "b" * (length - 2), "", "ü" * 3000, *GERMAN]
    write("t.de", "\n".join(german)), write("t.en", text(["A.", "B.", "C.", "D.", *ENGLISH]))
    source, target = bitext(write("t", "") + ".{lang}").files
    assert list(source.read()) == german and len(source.pieces) > 2
    assert target.place(603)["line"] == 604


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.tsv", table([("de", "en"), *PAIRS]).encode("utf-16")),
        ("t.tsv", gzip.compress(table([("de", "en"), *PAIRS]).encode(), 0)),
        ("t.json", json.dumps([{"de": de, "en": en} for de, en in PAIRS], indent=1)),
    ],
    ids=["utf-16", "gzip", "list"],
)
def test_a_file_that_cannot_be_cut_is_read_whole(write, name, content):
    assert list(bitext(write(name, content)).lines()) == PAIRS


def test_a_table_that_quotes_only_far_down_is_read_whole(write):
    pairs = [(de, "Yes." if i < 300 else "One\nmore.") for i, de in enumerate(GERMAN)]
    rows = [(de, f'"{en}"' if "\n" in en else en) for de, en in pairs]
    found = bitext(write("t.tsv", table([("de", "en"), *rows])))
    assert list(found.lines()) == [(de, en.replace("\n", " ")) for de, en in pairs]


@pytest.mark.parametrize("name", ["t.tsv", "t.{lang}"])
def test_bad_rows_are_counted_once_and_named_by_their_line(write, tmp_path, name):
    def written(*bad):
        german = [line.encode() + b"\xff" * (i in bad) for i, line in enumerate(GERMAN)]
        write("t.de", b"\n".join([b"de", *german])), write("t.en", text(["en", *ENGLISH]))
        write("t.tsv", b"de\ten\n" + b"\tYes.\n".join([*german, b""]))
        return str(tmp_path / name)

    with pytest.raises(UserError, match="line 502: byte 0xff"):
        bitext(written(500))
    source = {"path": written(1, 500), "bad_rows": "skip"}
    assert [row["line"] for row in report(source).first_bad_rows] == [3, 502]
    side = bitext(source).files[0]
    assert list(side.read())[-598:] == [GERMAN[0], *GERMAN[2:500], *GERMAN[501:]]
    assert side.place(side.lines - 1)["line"] == 601


def test_shards_of_aligned_text_are_paired_by_name(write, tmp_path):
    for name, part in {"b": slice(2, 5), "a": slice(2), "c": slice(5, 5)}.items():
        write(f"t-{name}.de", text(GERMAN[part])), write(f"t-{name}.en", text(ENGLISH[part]))
    found = bitext(source := f"{tmp_path}/t-*.{{lang}}")
    assert list(found.lines()) == PAIRS[:5]
    assert found.files[1].place(3) == {"file": f"{tmp_path}/t-b.en", "line": 2}

    write("t-a.en", text(ENGLISH[:3])), write("t-b.en", text(ENGLISH[3:5]))
    with pytest.raises(UserError, match=r"t-a\.de has 2 lines but .*t-a\.en has 3"):
        bitext(source)
    (tmp_path / "t-c.en").rename(tmp_path / "t-d.en")
    with pytest.raises(UserError, match=r"t-c\.de has no partner"):
        bitext(source)
