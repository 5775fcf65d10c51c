import pytest

from gshard_moe import TrainedModel
from gshard_moe.cli.score_tables import _language_notes
from gshard_moe.config import Direction, EvalConfig
from gshard_moe.evaluation.held_out import HeldOut
from gshard_moe.evaluation.summary import Summarizer, shown_means
from gshard_moe.evaluation.wrong_language import LanguageCheck
from gshard_moe.metrics.scores import Bleu
from gshard_moe.runs.record import Record
from tests.released.observe import FIRST, HERE

ENGLISH = "Two young children are playing with their dog in the garden."
GERMAN = "Zwei kleine Kinder spielen mit ihrem Hund im Garten hinter dem Haus."
FRENCH = "Deux jeunes enfants jouent avec leur chien dans le jardin."
TEXT = {"en": ENGLISH, "eng_Latn": ENGLISH, "de": GERMAN, "fr": FRENCH, "tgt": "1 2 3 4"}


@pytest.fixture
def summarize():
    def summary(trained, outputs, run=FIRST / "adamw"):
        """`trained` has the size of each direction, and `outputs` its one translation."""
        record, sizes = Record.open(run), {Direction.parse(d): n for d, n in trained.items()}
        model = TrainedModel(record.config, record.vocabulary, sizes, None)
        translations = {Direction.parse(name): [text] for name, text in outputs.items()}
        held_out = HeldOut([], EvalConfig())
        for direction in translations:
            held_out.lines[direction] = [("source", TEXT[direction.target])]
            held_out.scorers[direction.target] = Bleu(direction.target, {}, [])
        return Summarizer(model, held_out)(translations)[0]

    return summary


def test_means_into_english_out_of_it_and_zero_shot(summarize):
    trained = dict.fromkeys(["de-en", "fr-eng_Latn", "en-de", "cs-de", "en-tgt"], 10)
    outputs = {"de-en": ENGLISH, "fr-eng_Latn": "", "en-de": GERMAN, "en-tgt": "1 2 3 4"}
    summary = summarize(trained, outputs | {"cs-de": "", "de-fr": ENGLISH, "cs-en": ENGLISH})
    groups = summary["groups"]
    assert {name: round(means["chrf"]) for name, means in groups.items() if "english" in name} == {
        "into_english": 50,
        "out_of_english": 100,
        "non_english": 0,
    }
    assert (groups["zero_shot"]["directions"], groups["zero_shot"]["wrong_language"]) == (2, 0.5)
    assert summary["mean_wrong_language"] == 1 / 4  # three directions cannot be judged
    notes = " ".join(_language_notes(summary))
    assert "does not know the target language: en-tgt." in notes and "mostly 'en': de-fr." in notes
    assert "too short to identify: fr-eng_Latn, cs-de." in notes


def test_nothing_is_called_zero_shot_for_a_public_model(summarize):
    summary = summarize({}, {"en-de": GERMAN}, HERE / "ffb4b15/imported")
    assert list(summary["groups"]) == ["out_of_english"]


@pytest.mark.parametrize(
    ("sizes", "rows"),
    [
        ([29000] * 4, []),
        ([29000, 28999, 28998, 28997], []),
        ([9000, 100, 10], []),  # each tier would repeat a direction
        ([9000, 8000, 100, 10], ["high resource", "mid resource", "low resource"]),
    ],
)
def test_tiers_that_say_nothing_are_left_out_of_tables_but_not_of_json(summarize, sizes, rows):
    trained = dict(zip(["de-en", "fr-en", "cs-en", "es-en"], sizes, strict=False))
    summary = summarize(trained, dict.fromkeys(trained, ENGLISH))
    assert list(shown_means(summary)) == rows
    assert summary["tiers"]["high"].keys() >= {"directions", "bleu", "chrf"}


def test_the_wrong_language_is_found_within_a_script_and_excused_by_the_reference():
    check = LanguageCheck([*[GERMAN] * 9, FRENCH], "de")
    found = check([ENGLISH, ENGLISH, FRENCH, "собака", "dog", *[GERMAN] * 4, FRENCH])
    assert found["wrong_language"] == 0.4
    assert found["language_id"] == {
        "doubt": None,
        "judged": 0.8,
        "references_rejected": 0.1,
        "found": {"en": 2, "fr": 1},
    }


@pytest.mark.parametrize(
    ("language", "references", "output", "doubt"),
    [
        ("tlh", [GERMAN] * 2, ENGLISH, "unknown_language"),
        ("de", [GERMAN, FRENCH], ENGLISH, "rejects_references"),
        ("de", [GERMAN] * 2, "a dog", "too_short"),
    ],
)
def test_no_share_is_given_where_it_cannot_be_known(language, references, output, doubt):
    found = LanguageCheck(references, language)([output] * 2)
    assert (found["wrong_language"], found["language_id"]["doubt"]) == (None, doubt)
