import csv
import io
import json
from xml.sax.saxutils import escape

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gshard_moe.config import Config, DataConfig
from gshard_moe.data.corpus.discovery import held_out_corpus, training_corpus
from gshard_moe.data.files import archives
from gshard_moe.data.files.lines import LONGEST_LINE, one_line
from gshard_moe.errors import UserError
from tests.stored import training_rows

PAIRS = [
    ('"Grüße", sagte er; ja', '"Greetings," he said; yes'),
    ('"Ein offenes Zitat', "NA"),
    ("a < b & c\u2028d 😀", 'a 5" nail'),
    ("null", "\\n 007"),
]


def spreadsheet(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def tmx(pairs, tags=("DE-de", "en")):
    def unit(pair):
        sides = zip(tags, pair, strict=True)
        return "".join(f'<tuv xml:lang="{t}"><seg>{escape(s)}</seg></tuv>' for t, s in sides)

    units = "".join(f"<tu><note>n</note>{unit(pair)}</tu>\n" for pair in pairs)
    start = '<?xml version="1.0" encoding="UTF-8"?><!DOCTYPE tmx SYSTEM "tmx14.dtd">'
    return f"{start}<tmx><body>{units}</body></tmx>"


def po(pairs, language="de"):
    def quoted(text):
        return json.dumps(text, ensure_ascii=False)

    units = "".join(f"\nmsgid {quoted(en)}\nmsgstr {quoted(de)}\n" for de, en in pairs)
    return f'msgid ""\nmsgstr "Language: {language}\\n"\n{units}'


def xliff_sides(pairs):
    return (f"<source>{escape(en)}</source><target>{escape(de)}</target>" for de, en in pairs)


def xliff1(pairs, language="de"):
    units = "".join(f'<trans-unit id="a">{sides}</trans-unit>\n' for sides in xliff_sides(pairs))
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n'
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2">'
        f'<file source-language="en" target-language="{language}"><body>{units}</body></file>'
        "</xliff>"
    )


def xliff2(pairs, language="de"):
    units = "".join(f"<segment>{sides}</segment>\n" for sides in xliff_sides(pairs))
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en" '
        f'trgLang="{language}"><file id="f"><unit id="a">{units}</unit></file></xliff>'
    )


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(pairs):
    rows = [{"id": "7", "translation": {"de": de, "en": en}} for de, en in pairs]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


FORMS = {
    "bare.tsv": lambda pairs: "EN\tde\n" + "\n".join(f"{en}\t{de}" for de, en in pairs),
    "plain.csv": lambda pairs: spreadsheet(
        [("id", "de", "en"), *((i, *p) for i, p in enumerate(pairs))]
    ),
    "title.csv": lambda pairs: (
        "My corpus, 2026\n\n"
        + spreadsheet([("German", "English"), ("", ""), *pairs], delimiter=";")
    ),
    "long.csv": lambda pairs: spreadsheet(
        [
            ("sourceLang", "TARGETLANG", "sourceString", "target_text"),
            *(("deu", "en-US", *p) for p in pairs),
        ]
    ),
    "flat.jsonl": lambda pairs: jsonl({"id": 1, "de": de, "En": en} for de, en in pairs) + "\n",
    "hub.jsonl": lambda pairs: jsonl({"translation": {"de": de, "en": en}} for de, en in pairs),
    "list.json": lambda pairs: json.dumps([{"de": de, "en": en} for de, en in pairs], indent=1),
    "memory.tmx": tmx,
    "catalog.po": po,
    "one.xliff": xliff1,
    "two.xlf": xliff2,
    "hub.parquet": parquet,
}
SAVINGS = [
    ("", "utf-8"),
    (".gz", "utf-8-sig"),
    (".bz2", "utf-16"),
    (".xz", "utf-16-be"),
    (".zip", "utf-8"),
]


def token_ids(source):
    data = DataConfig(train=source, directions="xx-en", row_length=64)
    return training_rows(Config(data=data)).load(np.arange(4))


@pytest.mark.parametrize("form", [*FORMS, "quoted.tsv", "text"])
def test_every_form_gives_the_same_token_ids(form, write):
    def aligned(stem, suffix="", encoding="utf-8", end="\n"):
        for language, side in zip(("de", "en"), zip(*PAIRS, strict=True), strict=True):
            path = write(f"{stem}.{language}{suffix}", end.join(side).encode(encoding))
        return path.replace(f".en{suffix}", f".{{lang}}{suffix}")

    expected = token_ids(aligned("clean"))
    for i, (suffix, encoding) in enumerate(SAVINGS):
        name = f"é [{i}] {form}"
        if form == "text":
            path = aligned(name, suffix, encoding, "\r\n")
        else:
            content = (
                FORMS[form](PAIRS)
                if form in FORMS
                else spreadsheet([("de", "en"), *PAIRS], delimiter="\t")
            )
            path = write(
                name + suffix, content if form == "hub.parquet" else content.encode(encoding)
            )
        unmarked = encoding if encoding == "utf-16-be" else None
        np.testing.assert_equal(token_ids({"path": path, "encoding": unmarked}), expected)


TEXT = st.text(st.sampled_from("ab ,;|\"'\\<&é中\x85\u2028\u2029\r"), max_size=8).map("x{}y".format)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=9))
def test_no_reader_loses_repeats_splits_or_crosses_a_pair(write, read, monkeypatch, pairs):
    monkeypatch.setattr(archives, "CHUNK_BYTES", 101)
    for name, form in FORMS.items():
        write(name, form(pairs))
        found = [[text.split() for text in pair] for pair in read(name)["de-en"]]
        assert found == [[one_line(text).split() for text in pair] for pair in pairs], name


def test_regional_tags(write, read):
    write("t.tmx", tmx([("br", "pt", "en")], ("pt-br", "pt_PT", "en")))
    assert read("t.tmx", "xx-en") == {"pt-BR:en": [("br", "en")], "pt-PT:en": [("pt", "en")]}
    assert read("t.tmx", "pt-en") == {"pt-en": [("br", "en"), ("pt", "en")]}
    write("t.tmx", tmx([("br", "pt", "en")], ("pt-BR", "pt", "en")))
    assert read("t.tmx", "pt-en") == {"pt-en": [("pt", "en")]}
    with pytest.raises(UserError, match="its languages are en, pt, pt-BR"):
        read("t.tmx", "pt-PT:en")


def test_a_table_without_a_header_needs_its_columns(write, read):
    path = write("t.tsv", "Hi.\tHallo.\tcredit\nNo.\tNein.\tcredit\n")
    with pytest.raises(UserError, match=r"columns: \[de, en\]"):
        read("t.tsv")
    expected = {"de-en": [("Hallo.", "Hi."), ("Nein.", "No.")]}
    assert read({"path": path, "columns": ["en", "de"]}) == expected
    path = write("t.txt", "A\tB\nHi.\tHallo.\nNo.\tNein.\n")
    assert read({"path": path, "format": "tsv", "columns": {"de": "b", "en": "a"}}) == expected


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("t.tsv", "en\tde\nb\ta\nd\tc", ["de", "en"]),
        ("t.tsv", "My corpus\nsource\ttarget\na\tb\nc\td", ["de", "en"]),
        ("t.tsv", "Deutsch\tEnglish\na\tb\nc\td", ["de", "en"]),
        ("t.tsv", "de;en\na;b\nc;d", []),
        ("t.csv", "a;b;0,95\nc;d;0,5", ["de", "en"]),
        ("t.jsonl", '{"de": "a", "en": "b"}\n{"en": "d", "de": "c"}', ["de", "en"]),
        ("t.tsv", "id\tde\ten\nmenu.open\ta\tb\nmenu.close\tc\td", []),
        ("t.tsv", 'de\ten\n"a\n"\t"\nb"\nc\td', []),
        ("t.tsv", '"de"\t"en"\n"a"\t"b"\n"c"\t"d"', []),
        (
            "t.jsonl",
            jsonl(
                [
                    {"de": "x"},
                    {"de": "a", "en": "b", "lid": {"de": 1, "en": 1}},
                    {"de": "c", "en": "d"},
                ]
            ),
            [],
        ),
    ],
)
def test_nothing_but_the_texts_becomes_a_pair(write, read, name, content, columns):
    source = {"path": write(name, content), "columns": columns}
    assert read(source, "xx-en") == {"de-en": [("a", "b"), ("c", "d")]}


def test_indonesian_is_no_identifier(write, read):
    write("t.jsonl", jsonl([{"translation": {"id": "2020", "ms": "2020", "en": "2020"}}]))
    assert list(read("t.jsonl", "xx-en")) == ["id-en", "ms-en"]


def test_shards_pairs_and_formats_mix(write, tmp_path):
    for i in 1, 0:
        write(f"t-{i}.parquet", parquet([(f"de {i}", "en")]))
    write("t.en-fr.tsv", "fr-FR\ten\nfr\ten")
    config = DataConfig(
        train=[f"{tmp_path}/t-*.parquet", f"{tmp_path}/t.{{pair}}.tsv"], directions="xx-en"
    )
    found = {str(b.direction): [source for source, _ in b.lines()] for b in training_corpus(config)}
    assert found == {"de-en": ["de 0", "de 1"], "fr-en": ["fr"]}


def test_a_test_set_keeps_pairs_with_an_empty_side(write):
    config = DataConfig(test=write("t.tsv", "de\ten\tfr\n\tb\na\n\nc\td\te"), directions="de-en")
    [bitext] = held_out_corpus(config, "test", [])
    assert list(bitext.lines()) == [("", "b"), ("a", ""), ("c", "d")]


def test_inline_codes_are_markup(write, read):
    marked = "a <bpt i='1'>&lt;b&gt;</bpt><hi>b</hi><ept i='1'>&lt;/b&gt;</ept>\n  c"
    path = write("t.tmx", tmx([("X", "d")]).replace("X", marked))
    assert read("t.tmx") == {"de-en": [("a <b>b</b> c", "d")]}
    without = {"path": path, "options": {"inline_codes": False}}
    assert read(without) == {"de-en": [("a b c", "d")]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.tsv", "de\ten\na\tb\na\tb\tc\n", "line 3 has 3 columns"),
        ("t.tsv", b"de\ten\na\t\xe9\n", r"t\.tsv, line 2: byte 0xe9"),
        ("t.tsv.gz", "de\ten\n" + "a" * (LONGEST_LINE + 1), "line 2 has over"),
        ("t.csv", 'de,en\na,b\n"open,c\nd,e\n', "line 3"),
        ("t.csv", "de,en\n", "holds no text"),
        ("t.jsonl", '{"de": "a", "en": "b"}\n{"de"', "line 2"),
        ("t.jsonl", '{"de": "\\ud800", "en": "b"}', "line 1"),
        ("t.jsonl", '{"a1": "a", "b1": "b"}', "columns: {de: 'a1', en: 'b1'}"),
        ("t.jsonl", "[" * 100_000, r"item 1 is broken JSON \(too deep"),
        ("t.jsonl", '{"de":' * 100_000, r"line 1 is broken JSON \(too deep"),
        ("t.tmx", '<!DOCTYPE tmx [<!ENTITY e SYSTEM "own.txt">]><tmx>&e;</tmx>', "entity 'e'"),
        ("t.tmx", "<tmx>\n<tu>", "line 2"),
        ("t.parquet", "text", "Cannot read"),
        ("t.docx", "text", "format: tsv"),
        ("t.tsv", b"\x1f\x8b\x08cut", "Cannot read"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_faults_name_their_place(write, read, name, content, message):
    write(name, content)
    with pytest.raises(UserError, match=message):
        read(name)


def test_expansion_is_limited(write, read, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 0)
    write("t.tsv.xz", "de\ten\n" + "a\tb\n" * 100_000)
    with pytest.raises(UserError, match="expands more than 200 times"):
        read("t.tsv.xz")
