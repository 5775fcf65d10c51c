import numpy as np
import pytest
import sacrebleu

from gshard_moe.config import Direction, EvalConfig
from gshard_moe.evaluation.gains import add_gains, resampled
from gshard_moe.evaluation.held_out import HeldOut
from gshard_moe.metrics.scores import Bleu, Measured

KEY = "bleu", "de-en"
RNG = np.random.default_rng(0)
REFERENCES = [" ".join(map(str, RNG.integers(50, size=RNG.integers(3, 12)))) for _ in range(200)]


def spoiled(rate):
    return [" ".join(w if RNG.random() > rate else "x" for w in r.split()) for r in REFERENCES]


def test_a_resample_scores_as_the_repeated_sentences_do():
    hypotheses, times_RN = ["", *spoiled(0.3)[1:]], RNG.integers(3, size=(3, 200))
    bleu = Bleu("en", {}, REFERENCES)
    statistic_NS = bleu.statistics((), hypotheses, [[r] for r in REFERENCES])
    found = Measured(bleu, statistic_NS).resampled(times_RN)
    for score, times_N in zip(found, times_RN, strict=True):
        lines, references = (np.repeat(t, times_N).tolist() for t in (hypotheses, REFERENCES))
        assert score == pytest.approx(sacrebleu.corpus_bleu(lines, [references]).score)


def test_intervals_are_paired():
    held_out, direction = HeldOut([], EvalConfig()), Direction("de", "en")
    held_out.lines[direction] = [("", reference) for reference in REFERENCES]
    held_out.scorers["en"] = Bleu("en", {}, REFERENCES)

    def system(lines):
        measured = held_out.measured({direction: lines}, ["bleu"])
        bleu = measured[direction]["bleu"].score
        entry = {"directions": {"de-en": {"bleu": bleu}}, "tiers": {}, "groups": {}}
        return entry, resampled(held_out, measured)

    def interval(lines):
        entry, samples = system(lines)
        add_gains(entry, samples, *system(base))
        return entry["interval"]

    base = spoiled(0.3)
    assert interval(base) == [0, 0]
    low, high = interval(REFERENCES[:10] + base[10:])  # a small gain, but a sure one
    assert 0 < low < high < np.ptp(np.percentile(system(base)[1][KEY], [2.5, 97.5]))
    low, high = interval(spoiled(0.3))
    assert low < 0 < high


def test_seeds_widen_an_interval_to_that_of_students_t():
    gain_N, samples = np.array([0.5, 1.0, 1.5]), {KEY: np.ones(1000)}
    entry, base = (
        {"directions": {"de-en": {"bleu": bleu}}, "tiers": {}, "groups": {}} for bleu in (1, 0)
    )
    add_gains(entry, samples, base, {KEY: np.zeros(1000)}, {KEY: gain_N})
    reach = 4.303 * 0.5 / 3**0.5  # the quantile for two degrees of freedom
    assert entry["interval"] == pytest.approx([1 - reach, 1 + reach], abs=0.03)


def test_directions_with_the_same_references_share_their_draws():
    held_out, lines = HeldOut([], EvalConfig()), spoiled(0.3)
    held_out.scorers["en"] = Bleu("en", {}, REFERENCES)
    for language, order in ("de", 1), ("fr", 1), ("cs", -1):
        held_out.lines[Direction(language, "en")] = [("", r) for r in REFERENCES[::order]]
    translations = dict(zip(held_out.lines, [lines, lines, lines[::-1]], strict=True))
    german, french, czech = resampled(held_out, held_out.measured(translations, ["bleu"])).values()
    assert (german == french).all() and abs(np.corrcoef(german, czech)[0, 1]) < 0.15
