from hypothesis import given
from hypothesis import strategies as st

from gshard_moe.decoding.splitting import split_line


@given(st.text("ab .,。中", min_size=1, max_size=200).map(str.strip), st.integers(1, 20))
def test_parts_fit_and_hold_all_the_text(text, most):
    parts = split_line(text, lambda part: len(part) <= most)
    assert max(map(len, parts)) <= most
    assert "".join(parts).replace(" ", "") == text.replace(" ", "")


def test_sentences_are_preferred_to_clauses_and_words():
    parts = split_line("One. Two, and three! Four five six, seven eight.", lambda p: len(p) < 16)
    assert parts == ["One.", "Two, and three!", "Four five six,", "seven eight."]
