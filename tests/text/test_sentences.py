import pytest
from hypothesis import given
from hypothesis import strategies as st

from gshard_moe.text.sentences import cut_to_fit, split_sentences


@given(st.text("ab .,。中", min_size=1, max_size=200).map(str.strip), st.integers(1, 20))
def test_parts_fit_and_hold_all_the_text(text, most):
    parts = cut_to_fit(text, lambda part: len(part.strip()) <= most)
    assert max(len(part.strip()) for part in parts) <= most and "".join(parts) == text


def test_sentences_are_preferred_to_clauses_and_words():
    parts = cut_to_fit("One. Two, and three! Four five six, seven eight.", lambda p: len(p) < 17)
    assert parts == ["One. ", "Two, and three! ", "Four five six, ", "seven eight."]


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("de", ["Dr. Müller kam am 3. Mai.", "Er ging z. B. heim!", "Wirklich?"]),
        ("de", ["Es war am 3. Oktober.", "Ja."]),
        ("src", ["Mr. Smith paid $3.50.", "He left."]),
        ("zh", ["你好。", "我很好！", "谢谢"]),
        ("hi", ["यह एक है।", "वह दो है।"]),
        ("en", ["123! Go home!", "Now! 😀"]),
        ("en", ['"A man runs.', "A woman sings.", 'A dog barks."']),
        ("de", ["„Er kam.", "Sie ging.“"]),
        ("en", ["(It rained.", "We left.)"]),
        ("en", ['"Go home!" he said, "and stay there."']),
        ("en", [""]),
        ("en", ['He said, "I am here.', "You are there.", 'We go."', "Then he left."]),
        ("en", ['"Are you well?" Tom asked.', '"Are you?"', '"Yes."']),
        ("en", ["i went home.", "it was late.", "why?", "no idea"]),
        ("en", ["It takes abt. five days.", "Call System.Exit now."]),
        ("en", ["She is 5.", "He is older."]),
        ("fr", ["« Il pleut. »", "Nous partons."]),
        ("de", ["Der 2. Weltkrieg endete 1945.", "Dann kam Frieden."]),
        ("cs", ["Bylo 4. března.", "Pršelo."]),
        ("de fr cs", ["Montag, 4. März 2019"]),
        ("de fr hy", ["Er mag Hunde bzw. Katzen.", "Mme. Dupont auch."]),
    ],
)
def test_sentences_are_found_by_the_rules_of_their_language(language, sentences):
    text = ("" if language == "zh" else " ").join(sentences)
    assert [part.strip() for part in split_sentences(text, language.split())] == sentences


@given(
    st.text("aB .!?\"'()。中…1😀", max_size=80), st.sampled_from(["de", "en", "ja", "ar", "src"])
)
def test_sentences_hold_all_the_text(text, language):
    assert "".join(split_sentences(text, [language])) == text
