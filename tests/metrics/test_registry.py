import pytest
import sacrebleu

import gshard_moe
from gshard_moe import UserError, register_metric
from gshard_moe.evaluation.kept import numbers_kept
from gshard_moe.metrics.registry import scorer
from gshard_moe.metrics.scores import Bleu, Measured
from gshard_moe.runs.record import Record
from tests.commands import metrics
from tests.stored import in_process


@register_metric("test_gap", higher_is_better=False)
def gap(sources, translations, references):
    return [abs(len(a) - len(b)) for a, b in zip(translations, references, strict=True)]


def score(name, translations, references, language="en"):
    own = scorer(name, Bleu(language, {}, [texts[0] for texts in references]))
    return Measured(own, own.statistics([""] * len(translations), translations, references)).score


def test_ter_is_sacrebleus_and_finds_words_without_spaces():
    texts, references = ["the cat sat down", "a dog"], ["down the cat sat", "one big dog"]
    expected = sacrebleu.corpus_ter(texts, [references]).score
    assert score("ter", texts, [[text] for text in references]) == pytest.approx(expected)
    assert score("ter", ["我喜欢猫"], [["我喜欢狗"]], "zh") == 25


def test_the_best_reference_counts():
    assert score("test_gap", ["abc", "a"], [["a", "abcd"], ["abcd"]]) == 2


@pytest.mark.parametrize("result", [0.5, [1], [1, None], [1, float("nan")], ["1", "2"]])
def test_a_metric_must_score_each_sentence(result):
    register_metric("test_bad")(lambda *_: result)
    with pytest.raises(UserError, match="a finite number for each sentence"):
        score("test_bad", ["a", "b"], [["a"], ["b"]])


@pytest.mark.parametrize("name", ["bleu", "loss", "sentences", "a/b"])
def test_a_name_in_use_is_refused(name):
    with pytest.raises(UserError, match="Choose another name"):
        register_metric(name)


def test_numbers_match_across_separators_and_scripts():
    sources = ["1,250.50 on 05/12", "٤٢", "7 or 7", "none"]
    assert numbers_kept(sources, ["1 250,50 am 12.5.", "42", "7", "9"]) == 6 / 7
    assert numbers_kept(["10,00,000"], ["1.000.000"]) == 1 > numbers_kept(["0,125"], ["125"])
    assert numbers_kept(["none"], ["9"]) is None


@pytest.mark.slow
def test_a_metric_picks_the_best_checkpoint_stops_early_and_is_compared(tmp_path):
    rounds = iter(range(1000))

    @register_metric("test_later", higher_is_better=False)
    def later(sources, translations, references):
        return [next(rounds)] * len(sources)

    overrides = ["eval={metrics: [ter], best: test_later}", "train={eval_every: 10, patience: 2}"]
    config = gshard_moe.load_config("tiny", [*overrides, "train.eval_sentences=4"])
    assert gshard_moe.train(config, tmp_path) == 30
    first, *_, last = metrics(tmp_path)
    assert first["dev_test_later"] < last["dev_test_later"] and last["dev_ter"] > 0
    assert first["dev_loss"] > last["dev_loss"]
    record = Record.open(tmp_path)
    assert record.checkpoints.select_one("best") == 10 and record.has_finished()
    for use in gshard_moe.evaluate, gshard_moe.Translator.load:
        with pytest.raises(UserError, match="ranked by test_later"):
            use(tmp_path, step="best", overrides=["eval.best=ter"])

    _, b = gshard_moe.compare(tmp_path, tmp_path, "dev", ["best", "latest"])["runs"]
    assert list(b["gains"]) == ["bleu", "ter", "test_later"] and "mean_chrf" not in b
    own = b["gains"]["test_later"]
    assert own["gain"] > 0 and own["interval"] == pytest.approx([own["gain"]] * 2)
    shown = in_process("compare", tmp_path, tmp_path, "--split=dev", "--step=10,30").stdout
    assert "Gains by metric" in shown and "TER" in shown and "test_later" in shown
    in_process("report", f"--workdir={tmp_path}")
    assert "Dev TER" in (tmp_path / "report.html").read_text()
