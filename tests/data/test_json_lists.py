"""A JSON file that is one list of objects, as scripts and editors write it."""

import json
import math

import pytest

from gshard_moe.data.files import archives
from gshard_moe.data.formats import json_parquet
from gshard_moe.errors import UserError
from tests.data.samples import PAIRS, report, text

ROWS = [{"de": de, "en": en} for de, en in PAIRS]
LIST = json.dumps(ROWS, indent=1)

# Each of these could be taken for the end of a string, a NaN or half of a surrogate pair.
TRICKY = [
    *ROWS,
    {"de": ": NaN, sagte er.", "en": 'It printed "x": NaN, and Infinity.'},
    {"de": "Der Pfad ist C:\\", "en": "Write \\ud83d or \\\\ud83d there.", "score\\": math.nan},
    {"de": "Schön 😀😀.", "en": "Nice \\😀 [one], {really}.", "scores": [math.nan, -math.inf]},
    {"de": "Die Zahl.", "en": 1e-07, "hash": 2**70, "odd": "\ud83d", "limit": math.inf},
]


@pytest.mark.parametrize("indent", [None, 1])
def test_nested_translations_and_a_cut_file(write, read, indent):
    content = json.dumps([{"translation": row} for row in ROWS], indent=indent)
    assert read(write("c.json", content)) == {"de-en": PAIRS}
    with pytest.raises(UserError, match=r"c\.json, item 6 is broken JSON"):
        read(write("c.json", content[:-30]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_byte_order_marks_and_line_ends(write, read, encoding, line_end):
    content = f"\n {json.dumps(ROWS, indent=1, ensure_ascii=False)}\n\n".replace("\n", line_end)
    assert read(write("c.json", content.encode(encoding))) == {"de-en": PAIRS}


@pytest.mark.parametrize("chunk_bytes", [1, 2, 3, 7, 64, 1 << 20])
def test_a_list_gives_what_json_lines_give_wherever_chunks_end(
    write, read, monkeypatch, chunk_bytes
):
    expected = read(write("c.jsonl", text(map(json.dumps, TRICKY))))
    assert expected["de-en"] == [(row["de"], str(row["en"])) for row in TRICKY]
    monkeypatch.setattr(archives, "CHUNK_BYTES", chunk_bytes)
    assert read(write("c.json", json.dumps(TRICKY))) == expected
    unescaped = json.dumps(TRICKY, ensure_ascii=False, indent=1)
    assert read(write("d.json", unescaped.encode(errors="backslashreplace"))) == expected


def test_nan_is_an_empty_text(write, read):
    rows = [{"de": math.nan, "en": "Thanks."}, *ROWS, {"de": "Danke.", "en": math.nan}]
    assert read(write("c.json", json.dumps(rows)))["de-en"] == [
        ("", "Thanks."),
        *PAIRS,
        ("Danke.", ""),
    ]


def test_an_integer_that_python_cannot_convert_is_a_missing_value(write, read):
    content = LIST.replace("{", f'{{"n": {"9" * 5000}, "m": -{"9" * 5000},', 1)
    assert read(write("c.json", content)) == {"de-en": PAIRS}


def test_a_string_may_hold_raw_tabs_and_line_ends(write, read):
    content = LIST.replace("Der Zug", "Der\r\nZug").replace("The train", "The\ttrain")
    [first, *rest] = read(write("c.json", content))["de-en"]
    assert first == (PAIRS[0][0], "The\ttrain leaves at eight.") and rest == PAIRS[1:]


@pytest.mark.parametrize(
    ("item", "fault"),
    [
        (r'{"de": "Gut \ud83d", "en": "Fine."}', "has a text that is not valid Unicode"),
        (r'{"de": "Gut \uDE00 so", "en": "Fine."}', "has a text that is not valid Unicode"),
        (r'{"de": "\ud83d\u00e4", "en": "Fine."}', "has a text that is not valid Unicode"),
        (r'{"de": "\ud83d\ud83d\ude00", "en": "Fine."}', "has a text that is not valid Unicode"),
        ('{"de": ["Gut."], "en": "Fine."}', "has .* in place of a text"),
        ('["Gut.", "Fine."]', "is not an object"),
        ("null", "is not an object"),
    ],
)
def test_a_bad_item_is_named_by_its_number_and_can_be_skipped(write, read, item, fault):
    items = [*map(json.dumps, ROWS[:2]), item, *map(json.dumps, ROWS[2:])]
    path = write("c.json", "[\n" + ",\n\n".join(items) + "]")
    with pytest.raises(UserError, match=rf"c\.json, item 3 {fault}"):
        read(path)
    source = {"path": path, "bad_rows": "skip"}
    assert read(source) == {"de-en": PAIRS}
    assert [row["line"] for row in report(source).first_bad_rows] == [3]


@pytest.mark.parametrize(
    ("content", "item"),
    [
        (LIST + " done", 7),
        (LIST + "]", 7),
        (LIST + '"', 7),
        (LIST + "\n" + LIST, 7),
        (LIST[:-1], 7),
        (LIST[:-1] + ",]", 7),
        (LIST.replace("Brunnen", 'Brun"nen'), 2),
        (LIST.replace("Brunnen", r"Brun\qnen"), 2),
        (LIST.replace('"Wo', "Wo"), 2),
        (LIST.replace("},", "}", 1), 2),
        (LIST.replace('"', "'"), 1),
        ("[", 1),
        (f'[{{"de": "{"ä" * 40}" {"ä" * 40}}}]', 1),
        (f'[{{"de": "{"ä" * 40}"  {"ä" * 40}}}]', 1),
        (f'[{{"n": 1e{"9" * 30}}}]', 1),
    ],
    ids=lambda value: "" if isinstance(value, str) else str(value),
)
@pytest.mark.parametrize("bad_rows", ["error", "skip"])
def test_broken_syntax_is_never_skipped(write, read, content, item, bad_rows):
    in_words = r"[a-z]+ .+"  # and not the repr of ijson's bytes
    with pytest.raises(UserError, match=rf"c\.json, item {item} is broken JSON \({in_words}\)\."):
        read({"path": write("c.json", content), "bad_rows": bad_rows})


def test_an_unclosed_string_does_not_fill_the_memory(write, read, monkeypatch):
    monkeypatch.setattr(json_parquet, "_LONGEST_STRING", 1000)
    with pytest.raises(UserError, match=r"item 7 is broken JSON \(too long"):
        read(write("c.json", LIST[:-1] + ', {"de": "' + "a" * 2000))


@pytest.mark.parametrize("content", ["[]", " [\r\n]\r\n", "\ufeff[]"])
def test_an_empty_list_holds_no_text(write, read, content):
    with pytest.raises(UserError, match="holds no text"):
        read(write("c.json", content))
