from gshard_moe.config import Direction, EvalConfig
from gshard_moe.evaluation.held_out import HeldOut, short_names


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
