import json
import random

import pytest

import gshard_moe
from gshard_moe import Translator, UserError
from gshard_moe.config import Direction
from gshard_moe.decoding.glossary import Glossary
from tests.stored import in_process

SOURCES = ["vor 12 Tagen", "3 Meter", "in 5 Stunden"]
TERMS = "de\ten\ntagen\tweek\nMeter\tmeter\n"


@pytest.fixture(scope="module")
def translator(trained):
    return Translator.load(trained)


def test_only_a_missing_term_changes_a_translation(translator, write):
    plain = translator.translate(SOURCES, "en", "de")
    found = translator.translate(SOURCES, "en", "de", glossary=write("terms.tsv", TERMS))
    assert "week" in found[0] and "week" not in plain[0] and "meter" in plain[1]
    assert found[1:] == plain[1:]


@pytest.mark.parametrize("options", [{}, {"beam_size": 1}, {"top_k": 3}, {"max_length": 2}])
def test_any_terms_get_into_any_search(translator, options):
    draw = random.Random(0)
    words = ["zebra", "zebu", "zero hour", "days", "Öl", "数据", "12 12 13"]
    for _ in range(6):
        terms = dict(zip(["vor", "12", "Tagen"], draw.sample(words, 3), strict=True))
        [found] = translator.translate(SOURCES[:1], "en", "de", glossary=terms, **options)
        assert all(word.lower() in found.lower() for word in terms.values()), found


@pytest.mark.parametrize(
    ("term", "line"),
    [("µm", "12 µm"), ("911", "911"), ("Łódź", "vor Łódź"), ("東京", "vor東京"), ("A™", "A™ Tage")],
)
def test_a_term_that_the_model_cannot_read_is_replaced(translator, term, line):
    [found] = translator.translate([line], "en", "de", glossary={term: "zebra"})
    assert found.count("zebra") == 1 and term[-1] not in found


def test_the_best_of_several_is_the_one_translation(translator):
    asked = {"glossary": {"Tagen": "week"}, "source_lang": "de"}
    [several] = translator.nbest(SOURCES[:1], 4, **asked)
    assert [several[0].text] == translator.translate(SOURCES[:1], **asked)
    assert all("week" in text.lower() for text, _ in several)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeffEnglish;Notes;German\r\n"week";x;tagen \r\n;y;leer\r\n'.encode()),
        ("a.tsv", "de-DE\ten-US\ntagen\tweek\n".encode("utf-16")),
        ("a.jsonl.gz", b'{"de": "tagen", "en": "week"}\n'),
    ],
)
def test_a_glossary_is_read_as_any_table(write, name, content):
    glossary = Glossary(write(name, content))
    for direction in Direction("de", "en"), Direction("deu_Latn", "eng_Latn"):
        assert [term.targets for term in glossary.index(direction).find("Tagen leer")] == [
            ("week",)
        ]


def test_a_row_without_its_translation_is_named(write, caplog):
    Glossary(write("a.tsv", "de\ten\nMeter\tmeter\nTagen week\n")).index(Direction("de", "en"))
    assert "has no en for 'Tagen week'" in caplog.text


def test_refusals(translator, trained, write, refusal):
    terms = write("terms.tsv", TERMS)
    with pytest.raises(UserError, match="Give source_lang"):
        translator.translate(SOURCES, glossary=terms)
    with pytest.raises(UserError, match="are strings"):
        translator.translate(SOURCES, glossary={"Tagen": None})
    with pytest.raises(UserError, match="as a file"):
        Translator(translator.model, glossary={"Tagen": "week"})
    flags = f"--workdir={trained}", f"--input={write('in', 'x')}", "--source_lang=de"
    for glossary, message in [
        (write("other.tsv", "it\ten\nuno\tone\n"), "has no terms for de-en"),
        (write("empty.tsv", "de\ten\tfr\n\tweek\tsemaine\n"), "has no terms for de-en"),
        (write("bare.tsv", "Tagen\tweek\n"), "has no header"),
        (write("terms.xlsx", TERMS), "A glossary is a table"),
        (write("latin.tsv", "de\ten\nÖl\toil\n".encode("cp1252")), "UTF-8"),
        (terms + ".tsv", "No file"),
    ]:
        said = refusal("translate", *flags, f"--glossary={glossary}")
        assert message in said and "path: FILE" not in said
    said = refusal("translate", *flags, f"--glossary={terms}", f"--output={terms}")
    assert "would overwrite the glossary" in said


def test_eval_counts_terms_and_numbers_and_keeps_its_results_apart(run_copy, write, tmp_path):
    write("t.de", "vor 12 Tagen\nMontag\n"), write("t.en", "12 days ago\nMonday\n")
    overrides = [f"data.test={tmp_path}/t.{{lang}}", "data.directions=de-en"]
    plain = gshard_moe.evaluate(run_copy, overrides=overrides)
    flags = [f"--workdir={run_copy}", *(f"--set={x}" for x in overrides), "--json"]
    found = json.loads(in_process("eval", *flags, f"--glossary={write('a.tsv', TERMS)}").stdout)
    assert (found["mean_terms"], plain["mean_numbers"]) == (1, 1) and "mean_terms" not in plain
    assert found["measured"]["digest"] != plain["measured"]["digest"]
    assert len({own["directions"]["de-en"]["hypotheses"] for own in (found, plain)}) == 2
