import json

import pytest

from gshard_moe import check, load_config
from gshard_moe.errors import UserError
from tests.data.samples import ENGLISH, GERMAN, PAIRS, report, table, tar, text

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"
PAGE = "<!DOCTYPE html>\n<html><head><title>Not found</title></head>\n<body>404</body></html>\n"


@pytest.mark.parametrize(("content", "cause"), [(POINTER, "Git LFS"), (PAGE, "HTML page")])
@pytest.mark.parametrize(
    "source",
    [
        "c.{lang}",
        "c.{lang}.gz",
        "c.tsv",
        "c.jsonl",
        "c.tmx",
        "c.parquet",
        "c.tgz/c.{lang}",
        "c.zip",
    ],
)
def test_a_stand_in_is_named(read, tmp_path, source, content, cause):
    for language in "de", "en":
        (tmp_path / source.split("/")[0].format(lang=language)).write_text(content)
    with pytest.raises(UserError, match=cause):
        read(source)


def test_a_stand_in_in_an_archive_or_for_a_language_model(write, read):
    write("c.tar", tar({"c.de": POINTER, "c.en": POINTER})), write("c.en", POINTER)
    for source, directions in ("c.tar/c.{lang}", "de-en"), ("c.en", "en"):
        with pytest.raises(UserError, match="Git LFS"):
            read(source, directions)


def test_a_column_of_numbers_shows_the_columns_that_would_work(write, read):
    path = write("c.tsv", table((i, de, 900 + i, en) for i, (de, en) in enumerate(PAIRS)))
    with pytest.raises(UserError, match=r"only numbers.*columns: \[null, de, null, en\]"):
        read({"path": path, "columns": ["de", "en"]})
    assert read({"path": path, "columns": [None, "de", None, "en"]}) == {"de-en": PAIRS}


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["positive", "negative"] * 3, "only labels"),
        ([f"{i}.5" for i in range(6)], "only numbers"),
        ([f"<s id='{i}'>{line}</s>" for i, line in enumerate(GERMAN)], "markup"),
        ([json.dumps({"text": line}) for line in GERMAN], "markup"),
    ],
)
def test_what_is_no_sentence_is_refused_in_every_form(write, read, lines, cause):
    write("c.de", text(lines)), write("c.en", text(ENGLISH))
    pairs = list(zip(lines, ENGLISH, strict=True))
    write("c.tsv", table([("de", "en"), *pairs]))
    write("c.jsonl", text(json.dumps({"de": de, "en": en}) for de, en in pairs))
    for source in "c.{lang}", "c.tsv", "c.jsonl":
        with pytest.raises(UserError, match=f"holds {cause}"):
            read(source)


def test_a_word_list_is_text(write, read):
    words = [("Hund", "dog"), ("Katze", "cat"), ("Haus", "house"), ("Maus", "mouse"), ("3", "3")]
    write("c.tsv", table([("de", "en"), *words]))
    assert read("c.tsv") == {"de-en": words}


def test_xx_says_which_columns_it_left_out(write, read):
    rows = [("web", "news", 1700 + i, *pair) for i, pair in enumerate(PAIRS)]
    path = write("c.tsv", table([("src", "cat", "ts", "de", "en"), *rows]))
    assert read(path, "xx-en") == {"de-en": PAIRS}
    note = report(path, "xx-en").note()
    assert "took de, en as languages; left out " in note
    assert note.count("(only labels)") == 2 and "(only numbers" in note


def test_xx_says_which_files_it_left_out(write, read, tmp_path):
    for suffix in "de", "bak", "tok":
        write(f"train.{suffix}", text(GERMAN))
    write("train.en", text(ENGLISH))
    found = report(f"{tmp_path}/train.{{lang}}", "xx-en")
    assert found.languages == ["de", "en"]
    assert list(found.left_out) == [f"{tmp_path}/train.bak", f"{tmp_path}/train.tok"]
    assert set(read("train.{lang}", ["xx-en", "tok-en"])) == {"de-en", "tok-en"}


def test_a_direction_without_a_usable_pair_is_an_error(write, tmp_path):
    write("c.de", text(GERMAN)), write("c.en", text(ENGLISH)), write("c.fr", "\n" * 6)
    overrides = [f"data.train={tmp_path}/c.{{lang}}", "data.directions=[de-en, fr-en]"]
    with pytest.raises(UserError, match=r"fr-en.*empty"):
        check(load_config("tiny", [*overrides, "data.dev=null", "data.test=null"]))
