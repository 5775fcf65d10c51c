import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from gshard_moe.errors import UserError
from tests.data.samples import PAIRS, held_out, report, table, text
from tests.data.test_formats import tmx

ROWS = [*PAIRS[:3], ("BAD", "row"), *PAIRS[3:]]
TSV = table([("de", "en"), *ROWS]).encode()
JSONL = text(json.dumps({"de": de, "en": en}) for de, en in ROWS).encode()


def parquet():
    sides = [
        [line.encode().replace(b"BAD", b"\xff") for line in s] for s in zip(*ROWS, strict=True)
    ]
    columns = [pyarrow.array(side).view(pyarrow.string()) for side in sides]
    pyarrow.parquet.write_table(pyarrow.table(columns, ["de", "en"]), content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("wide.tsv", TSV.replace(b"BAD", b"a\tb\tc"), 5),
        ("bytes.tsv", TSV.replace(b"BAD", b"\xff"), 5),
        ("nul.tsv", TSV.replace(b"BAD", b"a\0"), 5),
        ("quote.csv", TSV.replace(b"\t", b";").replace(b"BAD", b'"open'), 5),
        ("broken.jsonl", JSONL.replace(b'"BAD"', b"BAD"), 4),
        ("surrogate.jsonl", JSONL.replace(b"BAD", rb"\ud800"), 4),
        ("list.jsonl", JSONL.replace(b'"BAD"', b"[1]"), 4),
        (
            "bytes.json",
            b"[" + JSONL.strip().replace(b"\n", b",\n").replace(b"BAD", b"\xff") + b"]",
            4,
        ),
        ("bytes.tmx", tmx(ROWS).encode().replace(b"BAD", b"\xff"), 4),
        ("bytes.parquet", parquet(), 4),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_an_error_unless_training_skips_it(write, read, name, content, line):
    path = write(name, content)
    with pytest.raises(UserError, match=rf"{name}, (line|row) {line}\b.*`bad_rows: skip`"):
        read(path)
    source = {"path": path, "bad_rows": "skip"}
    assert read(source) == {"de-en": PAIRS}
    assert [(row["file"], row["line"]) for row in report(source).first_bad_rows] == [(path, line)]
    for split in "dev", "test":
        with pytest.raises(UserError, match=f"A {split} set never skips"):
            held_out(source, split)


def test_a_bad_line_takes_its_partner_with_it(write, read, tmp_path):
    german, english = (text(side).encode() for side in zip(*ROWS, strict=True))
    path = write("c.de", german.replace(b"BAD", b"\xff"))
    write("c.en", english)
    source = {"path": f"{tmp_path}/c.{{lang}}", "bad_rows": "skip"}
    found = read(source, ["de-en", "en-de"])
    assert found == {"de-en": PAIRS, "en-de": [pair[::-1] for pair in PAIRS]}
    rows = report(source, ["de-en", "en-de"]).first_bad_rows
    assert [(row["file"], row["line"]) for row in rows] == [(path, 4)]
    write("c.en", english.replace(b"row\n", b""))
    with pytest.raises(UserError, match="has 7 lines but"):
        read(source)


@pytest.mark.parametrize(
    ("bad", "rows", "allowed"), [(10, 40, True), (11, 1100, True), (11, 1099, False)]
)
def test_many_bad_rows_are_an_error_again(write, bad, rows, allowed):
    good = [PAIRS[i % 6] for i in range(rows - bad)]
    path = write("c.tsv", table([("de", "en"), *good, *[("a", "b", "c")] * bad]))
    if allowed:
        assert report({"path": path, "bad_rows": "skip"}).bad_row_count == bad
    else:
        with pytest.raises(UserError, match=r"11 of the 1,099 rows .* allows 1%.* line 1090"):
            report({"path": path, "bad_rows": "skip"})
