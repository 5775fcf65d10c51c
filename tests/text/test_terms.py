import pytest

from gshard_moe.text.spans import Masked
from gshard_moe.text.terms import Term, TermIndex

INDEX = TermIndex(
    [
        *(("space", "Bereich"), ("Space Management", "Raumpflege"), ("data space", "Datenraum")),
        *(("US", "USA"), ("us", "uns"), ("share", "teilen"), ("share", "freigeben")),
        *(("C++", "C++"), ("user's guide", "Handbuch"), ("数据", "Daten"), ("empty", " ")),
    ]
)


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("A SPACE, and a space.", ["Bereich", "Bereich"]),
        ("spaces, workspace, space_id, empty", []),
        ("the data  space management", ["Raumpflege"]),
        ("data space or space", ["Datenraum", "Bereich"]),
        ("Tell us about the US", ["uns", "USA"]),
        ("C++ and C, in the user’s guide", ["C++", "Handbuch"]),
        ("这些数据很好", ["Daten"]),
        ("<b>data</b> space", ["Datenraum"]),
        ('<a class="space">x</a> {space} https://example.org/space', []),
    ],
)
def test_the_longest_whole_words_match(text, targets):
    assert [term.targets[0] for term in INDEX.find(Masked(text).text)] == targets


def test_a_repeated_source_has_alternatives():
    [term] = INDEX.find("Share it")
    assert term.is_in("Bitte freigeben") and term.is_in("Teilen Sie es")


@pytest.mark.parametrize(
    ("target", "text", "holds"),
    [
        ("Bereich", "in den Bereichen", True),
        ("Bereich", "IM BEREICH", True),
        ("Bereich", "im bereich", False),
        ("teilen", "verteilen", False),
        ("iPhone", "IPhone", False),
        ("数据", "这些数据", True),
    ],
)
def test_a_target_begins_a_word_and_may_take_an_ending(target, text, holds):
    assert Term("x", (target,)).is_in(text) == holds
