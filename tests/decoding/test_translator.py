import math
import random

import jax
import pytest

from gshard_moe import Translator
from gshard_moe.config import load_config
from gshard_moe.data.corpus.discovery import held_out_corpus
from gshard_moe.errors import UserError
from gshard_moe.sharding import make_mesh


@pytest.fixture(scope="module")
def translator(trained):
    return Translator.load(trained, mesh=make_mesh(devices=jax.devices()[:1]))


@pytest.fixture(scope="module")
def pairs(translator):
    """Those of one padded length, so that each batch size is compiled once."""
    corpus = held_out_corpus(load_config("tiny").data, "test", [])
    lines = [line for bitext in corpus for line in bitext.lines()]
    return [p for p in lines if len(translator.vocabulary.source.encode(p[:1])[0]) < 16]


@pytest.mark.slow
@pytest.mark.eight_devices
def test_batch_size_order_and_devices_change_no_translation(trained, translator, pairs):
    on_mesh, sources = Translator.load(trained), [source for source, _ in pairs]
    assert on_mesh.model.mesh.size == 8 and len(sources) > 64
    expected = on_mesh.translate(sources, batch_size=64)
    assert sum(a == b for a, (_, b) in zip(expected, pairs, strict=True)) > len(pairs) / 2

    order = random.Random(0).sample(range(len(sources)), len(sources))
    shuffled = on_mesh.translate([sources[i] for i in order], batch_size=7)
    assert shuffled == [expected[i] for i in order]
    for size in 1, 7, 64:  # on one device
        assert translator.translate(sources, batch_size=size) == expected


def test_empty_lines_stay_empty(translator):
    assert translator.translate([]) == []
    first, second, third = translator.translate(["", "vor 12\u2028Tagen", " "], batch_size=7)
    assert (first, third) == ("", "") and second == translator.translate(["vor 12 Tagen"])[0] != ""


def test_nbest_is_ranked_and_starts_with_the_translation(translator):
    [found] = translator.nbest(["vor 12 Tagen"], 3)
    assert [found[0].text] == translator.translate(["vor 12 Tagen"])
    assert 0 > found[0].score > found[1].score > found[2].score


@pytest.mark.parametrize(
    ("sentences", "options", "message"),
    [
        ("Hallo", {}, "list of sentences"),
        (["Hallo"], {"target_lang": "sw"}, "does not write 'sw'"),
        (["Hallo"], {"source_lang": "sw"}, "does not translate from 'sw'"),
        (["Hallo"], {"beam_sise": 2}, "Did you mean 'beam_size'"),
        (["Hallo"], {"tag": "bt"}, "trained without tags"),
        (["Hallo"], {"pivot": "fr"}, "does not write 'fr'"),
        (["Hallo"], {"prefixes": "Hi"}, "list of prefixes"),
        (["Hallo"], {"prefixes": ["a", "b"]}, "got 2 for 1"),
        (["Hallo"], {"prefixes": ["1 " * 40]}, "prefix of line 1 has over 32"),
    ],
)
def test_mistakes(translator, sentences, options, message):
    with pytest.raises(UserError, match=message):
        translator.translate(sentences, **options)


def test_a_long_line_is_translated_in_parts(translator, pairs, caplog):
    parts = [f"{source}!" for source, _ in pairs[:8]]
    parts = [part.replace(". ", ".") for part in parts]
    [whole] = translator.translate([" ".join(parts)], batch_size=7, split_sentences=False)
    assert whole == " ".join(translator.translate(parts, batch_size=7))
    assert "translated in parts" in caplog.text


SENTENCES = ["Morgen!", "Heute!", "Gestern!"]


def test_split_sentences_are_translated_as_if_alone(translator, caplog):
    line = " ".join(SENTENCES)
    [split] = translator.translate([line])
    assert split == " ".join(translator.translate(SENTENCES)) and not caplog.text
    lines = ["3 Meter", "", "Vor 3 Tagen. Heute. In 2 Wochen."]  # it was trained on no such line
    whole = translator.translate(lines, first_line=11, split_sentences=False)
    assert whole[2] != translator.translate(lines)[2]
    assert "Some translations seem to have lost a sentence: line 13." in caplog.text


def test_the_length_limit_names_its_lines(translator, caplog):
    translator.translate(["", "vor 12 Tagen"] * 22, max_length=1)
    assert "translations stopped at the length limit: lines 2, 4, 6," in caplog.text
    assert "38, 40 and 2 more." in caplog.text


def test_scoring_a_test_set_is_warned_in_brief(translator, caplog):
    plain = Translator(translator.model)
    plain.translate([" ".join(SENTENCES)], split_sentences=False)
    plain.translate(["vor 12 Tagen"], max_length=1)
    assert caplog.messages == ["1 of 1 translations stopped at the length limit."]


def test_lines_without_letters_pass_through(translator):
    symbols = ["12345", "...", "😀", "1.2.3, " * 30 + "4"]
    *kept, translated = translator.translate([*symbols, "vor 12 Tagen"])
    assert kept == symbols and [translated] == translator.translate(["vor 12 Tagen"])
    assert translator.translate(["12345"], keep_symbols=False) != ["12345"]
    [forced] = translator.translate(["12"], prefixes=["in 3"])
    assert forced.startswith("in 3")


def test_a_translation_begins_with_its_prefix(translator):
    sources = ["vor 12 Tagen", "vor 12 Tagen"]
    [free], [forced] = translator.nbest(sources, 1, prefixes=["", "in 3"], length_penalty=0)
    assert [free.text] == translator.translate(sources[:1], length_penalty=0)
    assert forced.text.startswith("in 3") and forced.score < free.score
    assert translator.score(sources[:1], [forced.text]) == pytest.approx([forced.score], abs=1e-3)


def test_samples_depend_on_the_seed_and_the_line_alone(translator):
    lines = ["vor 12 Tagen"] * 4 + [" ".join(SENTENCES)]
    options = {"temperature": 2.0}

    def texts(lines, **more):
        return [[h.text for h in found] for found in translator.nbest(lines, 6, **options, **more)]

    samples = texts(lines)
    assert all(len(own) == 6 and len(set(own)) > 1 for own in samples) and samples[0] != samples[1]
    assert texts(lines[3:], first_line=4) == samples[3:]
    assert texts(lines, seed=1) != samples


def test_scores_are_those_that_the_search_finds(translator, pairs):
    sources = [source for source, _ in pairs[:24]]
    found = [best for [best] in translator.nbest(sources, 1, length_penalty=0)]
    scores = translator.score(sources, [best.text for best in found])
    # The search may spell a word in other pieces than the tokenizer does.
    assert sum(abs(a - best.score) < 1e-3 for a, best in zip(scores, found, strict=True)) >= 20
    wrong = translator.score(sources, [best.text for best in reversed(found)])
    assert sum(wrong) < sum(scores) - 100


def test_every_pair_has_a_score_of_its_own(translator, caplog):
    sources = ["3 Meter", "", "3 Meter", "1 " * 20, "1 " * 2000]
    targets = ["3 meters", "3 meters", "", "1", "1"]
    *scores, unread = translator.score(sources, targets)
    assert all(-math.inf < score < scores[0] for score in scores[1:]) and unread == -math.inf
    assert "unreliable: line 4." in caplog.text and "score -inf: line 5." in caplog.text
    assert translator.score(sources[2:3], targets[2:3]) == pytest.approx(scores[2:3], abs=1e-4)
    with pytest.raises(UserError, match="got 1 for 5"):
        translator.score(sources, ["a"])


def test_scores_are_in_float32_whatever_the_model_computes_in(trained, translator):
    rounding = Translator.load(trained, overrides=["model.dtype=bfloat16"])
    pair = ["3 Meter"], ["in 3 days"]
    assert rounding.score(*pair) == pytest.approx(translator.score(*pair), abs=1e-5)
