import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gshard_moe.text.normalization import normalize, normalize_each, with_plain_punctuation

PLAIN = "Ein Mädchen läuft über eine Brücke."


@pytest.mark.parametrize(
    "text",
    [
        unicodedata.normalize("NFD", PLAIN),
        PLAIN.replace("ä", "a\u200b\u0308"),
        PLAIN.replace(" ", "\xa0"),
        PLAIN.replace(" ", "\u202f"),
        PLAIN.replace(" ", "\t"),
        *(f"{c}Ein Mäd{c}chen läuft {c}über eine Brücke.{c}" for c in "\xad\u200b\u200c\u200d"),
        *(f"{c}Ein Mäd{c}chen läuft über eine Brücke." for c in "\u200e\u202b\u2060\ufeff\ufe0f\a"),
        PLAIN.replace("d", "d\u200d\u200d"),
    ],
)
def test_text_that_looks_the_same_is_the_same(text):
    assert normalize(text) == PLAIN


@pytest.mark.parametrize(
    "text",
    [
        "می\u200cخواهم",
        "ශ්\u200dරී",
        "അവന്\u200d",
        "👩🏽\u200d💻 ❤\ufe0f\u200d🔥 1\ufe0f\u20e3",
        "🏴\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f",
        "你好，世界！（１）\u3000再见",
        "10² ½ ﬁ",
    ],
)
def test_what_spells_a_text_stays(text):
    assert normalize(text) == text


@given(st.text("aی❤1 \u0308\u200c\u200d\u200e\xad\xa0\ufe0f\u20e3"))
def test_once_is_enough(text):
    assert normalize(normalize(text)) == normalize(text)


def test_plain_punctuation():
    assert with_plain_punctuation("« Oui » – „ja“, it’s…") == '"Oui" - "ja", it\'s...'


@given(
    st.lists(st.text("ab \t\x7f\xa0\xad\u0301\u200e\ufe0f\u1100\u1161é", max_size=3), max_size=70)
)
def test_many_texts_are_normalised_as_each_is_alone(texts):
    assert normalize_each(texts) == list(map(normalize, texts))
