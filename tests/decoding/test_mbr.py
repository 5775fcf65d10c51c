import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from gshard_moe import Translator, UserError, register_metric
from gshard_moe.decoding.mbr import pairwise_chrf

SAMPLING = {"temperature": 1.5, "seed": 3}


@pytest.fixture(scope="module")
def translator(trained):
    return Translator.load(trained)


@given(st.lists(st.text("ab c", max_size=12), min_size=1, max_size=4))
def test_pairwise_chrf_is_sacrebleus(texts):
    expected = [[sacrebleu.sentence_chrf(a, [b]).score for b in texts] for a in texts]
    np.testing.assert_allclose(pairwise_chrf(texts), expected, atol=1e-9)


@register_metric("test_letters", higher_is_better=False)
def letters(sources, translations, references):
    assert set(sources) == {"vor 12 Tagen"}
    return list(map(len, translations))


@pytest.mark.parametrize(
    ("metric", "utility"),
    [
        ("chrf", lambda a, b: sacrebleu.sentence_chrf(a, [b]).score),
        ("ter", lambda a, b: -sacrebleu.sentence_ter(a, [b]).score),
        ("test_letters", lambda a, b: -len(a)),
    ],
)
def test_the_sample_that_agrees_best_is_kept(translator, metric, utility):
    [samples] = translator.nbest(["vor 12 Tagen"], 8, **SAMPLING)
    means = {a: np.mean([utility(a, b) for b, _ in samples]) for a, _ in samples}
    [[best]] = translator.nbest(["vor 12 Tagen"], 1, mbr=8, mbr_metric=metric, **SAMPLING)
    assert len(means) > 2
    assert best.score == pytest.approx(means[best.text]) == pytest.approx(max(means.values()))


def test_it_samples_by_itself_and_refuses_an_unknown_metric(translator):
    assert translator.translate(["vor 12 Tagen"], mbr=8) == ["12 days ago"]
    with pytest.raises(UserError, match="Did you mean 'chrf'"):
        translator.translate([], mbr=8, mbr_metric="chrF")
