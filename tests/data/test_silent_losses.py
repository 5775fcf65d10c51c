"""Inputs of which a part could go missing, or turn into nonsense, without a word."""

import json
import logging

import numpy as np
import pytest

from gshard_moe import check, load_config
from gshard_moe.errors import UserError
from tests.data.samples import ENGLISH, GERMAN, PAIRS, held_out, report, table, tar, text

MANY = [(f"{de} Nummer {i}.", f"{en} Number {i}.") for i in range(20) for de, en in PAIRS]


def objects(pairs, keys=("de", "en")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def test_rows_with_other_keys_are_counted(write, read, caplog):
    caplog.set_level(logging.INFO)
    rows = objects(PAIRS) + objects(MANY, ["a", "b"])
    assert read(write("c.jsonl", text(map(json.dumps, rows)))) == {"de-en": PAIRS}
    assert "120 records have no text" in caplog.text


def test_a_bad_byte_in_a_key_makes_a_bad_row(write):
    content = text(map(json.dumps, objects(MANY))).encode() + b'{"d\xff": "a", "en": "b"}\n'
    assert report({"path": write("c.jsonl", content), "bad_rows": "skip"}).bad_row_count == 1


def test_nan_is_an_empty_cell_and_a_list_on_one_line_has_row_numbers(write, tmp_path):
    path = write("c.json", json.dumps(objects([*PAIRS, ("Danke.", float("nan"))])))
    found = check(load_config("tiny", [f"data.train={path}", "data.directions=de-en"]))
    [example] = found["directions"]["de-en"]["examples"]["empty"]
    assert (example["line"], example["target"]) == (7, "")


@pytest.mark.parametrize("labels", [["ted.com", "paracrawl.eu"], ["खेल", "राजनीति"], ["CC (FR)"]])
def test_a_few_values_in_many_rows_are_labels(write, read, labels):
    rows = [(labels[i % len(labels)], *pair) for i, pair in enumerate(MANY)]
    assert read(write("c.tsv", table([("cat", "de", "en"), *rows])), "xx-en") == {"de-en": MANY}


def test_a_glossary_and_short_phrases_are_text(write, read):
    words = [(word, f"xe cút kít một bánh {word}") for word in ("Barrow", "Cart", "Dray", "Van")]
    assert read(write("c.tsv", table([("en", "vi"), *words])), "en-vi") == {"en-vi": words}
    phrases = [("你好", "Hello."), ("谢谢", "Thanks."), ("你好", "Hi."), ("谢谢", "Thank you.")]
    assert read(write("d.tsv", table([("zh", "en"), *phrases])), "zh-en") == {"zh-en": phrases}


def test_a_test_set_without_references_is_refused(write, tmp_path):
    write("c.de", text(GERMAN)), write("c.en", "\n" * 6)
    with pytest.raises(UserError, match=r"c\.en, in data\.test, holds only empty lines"):
        held_out(f"{tmp_path}/c.{{lang}}")


def test_xml_segments_are_matched_by_their_ids(write):
    def dataset(source_ids, reference_ids):
        def segments(ids, texts):
            return "".join(f'<seg id="{i}">{t}</seg>' for i, t in zip(ids, texts, strict=False))

        source = f'<src lang="de">{segments(source_ids, GERMAN)}</src>'
        reference = f'<ref lang="en">{segments(reference_ids, ENGLISH)}</ref>'
        return write("c.xml", f"<dataset><doc>{source}{reference}</doc></dataset>")

    assert held_out(dataset("11", "11")) == PAIRS[:2]
    with pytest.raises(UserError, match="segment 2 in a <src>, but in no <ref>"):
        held_out(dataset("12", "13"))


def test_a_stretch_of_other_line_ends_is_refused(write, read):
    content = table([("de", "en"), *MANY]) + table(MANY).replace("\n", "\r")
    with pytest.raises(UserError, match="line 122 has 119 carriage returns"):
        read({"path": write("c.tsv", content), "bad_rows": "skip"})


def test_bars_win_over_commas(write, read):
    lines = [f"Ja, {de} ||| {en}" for de, en in PAIRS]
    found = read({"path": write("c.csv", text([*lines, "Nein, danke."])), "columns": ["de", "en"]})
    assert found["de-en"][0] == (f"Ja, {GERMAN[0]}", ENGLISH[0])


def test_a_tar_loses_no_member(write, read):
    shard = table([("de", "en"), *PAIRS[:2]])
    whole = tar({"a.tsv": shard, "b.tsv": shard})
    for damaged in whole[:1024], whole[:1100], whole[:1024] + b"x" + whole[1025:]:
        write("c.tar", damaged)
        with pytest.raises(UserError, match="cut short"):
            read("c.tar/*.tsv")
    write("c.tar", whole + tar({"c.tsv": shard}))
    assert read("c.tar/*.tsv") == {"de-en": PAIRS[:2] * 3}
    write("d.tar", tar({"info.de": text(GERMAN), "info.en": text(ENGLISH)}))
    assert read("d.tar/info.{lang}") == {"de-en": PAIRS}


def test_a_misaligned_stretch_is_located_across_shards(write, tmp_path):
    length_N = np.random.default_rng(0).integers(2, 30, 3000)
    rows = [["wort " * n + f"{i}.", "word " * n + f"{i}."] for i, n in enumerate(length_N)]
    for i in range(1000, 2000):
        rows[i][1] = rows[i + 1][1]
    for name, own in {"a": rows[:1500], "b": rows[1500:]}.items():
        write(f"{name}.tsv", table([("de", "en"), *own]))
    overrides = [f"data.train={tmp_path}/*.tsv", "data.directions=de-en", "data.row_length=128"]
    found = check(load_config("tiny", overrides))
    [stretch] = found["directions"]["de-en"]["misaligned"]
    assert stretch["end"] == {"file": f"{tmp_path}/b.tsv", "line": stretch["last"] - 1499}
    assert any(f"a.tsv to {stretch['end']['line']} of {tmp_path}/b" in w for w in found["warnings"])
