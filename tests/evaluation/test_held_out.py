import pytest

from gshard_moe.config import DataConfig, Direction, EvalConfig, load_config
from gshard_moe.data.corpus.discovery import held_out_corpus
from gshard_moe.evaluation.held_out import HeldOut, short_names

PEOPLE = ["སྨན་པ་", "ངའི་ཨ་མ་", "ཞིང་པ་", "དགེ་རྒན་", "སློབ་མ་"]
TIBETAN = [f"{who}{when}སློབ་གྲྭར་འགྲོ་གི་རེད།" for who in PEOPLE for when in ("དེ་རིང་", "སང་ཉིན་")]


@pytest.fixture
def corpus(tmp_path):
    def corpus(language, references, second=None):
        sources = [f"This is sentence {i}." for i in range(len(references))]
        for name, lines in {"t.en": sources, f"t.{language}": references, "b": second}.items():
            (tmp_path / name).write_text("".join(f"{line}\n" for line in lines or ()))
        more = [str(tmp_path / "b")] if second else []
        test = {"path": str(tmp_path / "t.{lang}"), "references": more}
        return held_out_corpus(DataConfig(test=test, directions=f"en-{language}"), "test", [])

    return corpus


@pytest.mark.parametrize("language", ["bo", "tgt"])
def test_tibetan_with_nine_of_ten_outputs_exact_scores_high(corpus, language):
    held_out, direction = (
        HeldOut(corpus(language, TIBETAN), EvalConfig()),
        Direction("en", language),
    )
    score = held_out.measured({direction: [TIBETAN[1], *TIBETAN[1:]]}, ["bleu"])[direction][
        "bleu"
    ].score
    assert 95 < score < 100 and "tok:char" in held_out.scorers[language].signature


def test_a_part_of_a_set_has_the_tokenizer_of_the_whole(corpus):
    part = HeldOut(corpus("bo", ["Mozilla Firefox", *TIBETAN]), EvalConfig(), most=1)
    assert part.lines[Direction("en", "bo")][0][1] == "Mozilla Firefox"
    assert part.scorers["bo"].tokenizer == "char"


def test_a_digest_names_the_tokenizer(corpus):
    def named(language, references):
        held_out = HeldOut(corpus(language, references), EvalConfig())
        return held_out.measure(load_config("tiny"))["tokenizers"]

    assert named("bo", TIBETAN) == {"bo": "char"}
    assert named("zho", ["我们明天去学校。"]) == {"zho": "zh"}


def test_blank_references_are_located_in_their_own_files(corpus, tmp_path):
    texts = corpus("de", ["Eins.", " ", "Drei.", "\u200b"], ["Eins.", "", "", "Vier."])
    places = HeldOut(texts, EvalConfig()).blank_references(Direction("en", "de"))
    expected = [("t.de", 2), ("b", 3), ("t.de", 4)]
    assert places == [{"file": str(tmp_path / name), "line": line} for name, line in expected]


def test_faults_count_only_where_the_reference_has_none():
    cases = [
        ("Hund", "собака", "hund"),  # copied, and so in the wrong script
        ("Katze", "кошка", ""),
        ("Maus", "мышь", "mouse"),
        ("IBM", "IBM", "IBM"),
        ("", "", ""),
    ]
    held_out, direction = HeldOut([], EvalConfig()), Direction("de", "ru")
    held_out.lines[direction] = [case[:2] for case in cases]
    found = held_out.faults(direction, [case[2] for case in cases])
    assert found == {"copied": 0.2, "empty": 0.2, "wrong_script": 0.4}


def test_short_names():
    def names(text):
        return " ".join(short_names([Direction.parse(name) for name in text.split()]).values())

    assert names("de-en fr-en") == names("en-de en-fr") == "de fr"
    assert names("de-en en-de") == "de-en en-de" and names("de-en") == "de-en"
