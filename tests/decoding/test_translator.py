import random

import pytest

from gshard_moe import Translator
from gshard_moe.config import load_config
from gshard_moe.data.corpus.finding import held_out_corpus
from gshard_moe.errors import UserError
from tests.commands import command


@pytest.fixture(scope="module")
def translator(trained):
    return Translator.load(trained)


@pytest.fixture(scope="module")
def pairs(translator):
    """Those of one padded length, so that each batch size is compiled once."""
    corpus = held_out_corpus(load_config("tiny").data, "test", [])
    lines = [line for bitext in corpus for line in bitext.lines()]
    return [p for p in lines if len(translator.vocabulary.encode_source(p[:1], "en")[0]) <= 16]


@pytest.mark.slow
def test_batch_size_order_and_devices_change_no_translation(trained, translator, pairs):
    sources = [source for source, _ in pairs]
    assert translator.model.mesh.size == 8 and len(sources) > 64
    expected = translator.translate(sources, batch_size=64)
    assert sum(a == b for a, (_, b) in zip(expected, pairs, strict=True)) > len(pairs) / 2

    order = random.Random(0).sample(range(len(sources)), len(sources))
    shuffled = translator.translate([sources[i] for i in order], batch_size=7)
    assert shuffled == [expected[i] for i in order]
    for size in 1, 7, 64:  # on one device
        done = command(
            "translate", f"--workdir={trained}", f"--batch_size={size}", input="\n".join(sources)
        )
        assert done.stdout.splitlines() == expected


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
    ],
)
def test_mistakes(translator, sentences, options, message):
    with pytest.raises(UserError, match=message):
        translator.translate(sentences, **options)


def test_a_long_line_is_translated_in_parts(translator, pairs, caplog):
    parts = [f"{source}!" for source, _ in pairs[:8]]
    parts = [part.replace(". ", ".") for part in parts]
    [whole] = translator.translate([" ".join(parts)], batch_size=7)
    assert whole == " ".join(translator.translate(parts, batch_size=7))
    assert "translated in parts" in caplog.text
