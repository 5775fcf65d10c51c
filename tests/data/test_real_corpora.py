import numpy as np
import pytest

from gshard_moe.config import DataConfig
from gshard_moe.data.corpus.alignment import misaligned_stretches
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.data.files.lines import read_lines
from gshard_moe.data.tokenizers.vocabulary import build_vocabulary
from gshard_moe.metrics.scores import Bleu
from tests.commands import command, metrics, settings

SAMPLES = {
    "manythings.en-zh.tsv": ("zh-en", {"columns": ["en", "zh"]}),
    "tico19-terms.en-fr.csv": ("fr-en", {}),
    "tico19.en-fr.tmx": ("fr-en", {}),
    "tico19.en-zh.tmx.zip": ("zh-en", {}),
}


@pytest.mark.slow
def test_the_samples_train_together(corpora, tmp_path):
    sources = [{"path": str(corpora / "formats" / k), **v} for k, (_, v) in SAMPLES.items()]
    corpus = training_corpus(DataConfig(train=sources, directions="xx-en"))
    assert [str(b.direction) for b in corpus] == [direction for direction, _ in SAMPLES.values()]
    assert [b.size for b in corpus.bitexts[2:]] == [3071, 3071]
    overrides = settings(
        f"data.train={sources}",
        "data.directions=xx-en",
        "model.num_experts=1",
        "data.vocab.size=3000",
        "data.row_length=64",
        "data.batch_rows=8",
    )
    command("train", "--config=tiny", "--steps=40", f"--workdir={tmp_path}", *overrides)
    assert metrics(tmp_path)[-1]["loss"] < metrics(tmp_path)[0]["loss"] - 0.5


def test_ntrex_references_survive_the_vocabulary(corpora):
    names = {"de": "ref.deu", "ja": "ref.jpn", "th": "ref.tha", "zh": "ref.zho-CN", "en": "src.eng"}
    files = {k: corpora / f"ntrex/newstest2019-{v}.txt" for k, v in names.items()}
    source = {"files": {k: str(v) for k, v in files.items()}}
    config = DataConfig(
        train=source, directions="xx-en", vocab={"size": 2000, "sample_sentences": 2000}
    )
    vocabulary = build_vocabulary(config, training_corpus(config))
    for language, path in files.items():
        raw = path.read_bytes().decode().removesuffix("\r\n").split("\r\n")
        back = [
            vocabulary.decode_target(ids[:-1])
            for ids in vocabulary.encode_target(list(read_lines(path)))
        ]
        # Lines that come back the same need no scoring, and would only raise the score.
        changed = [(a, [b]) for a, b in zip(back, raw, strict=True) if a != b]
        assert len(back) == 1997
        if changed:
            scorer = Bleu(language, {"ja": "char"}, raw)
            assert scorer(*zip(*changed, strict=True)) >= 99.5


@pytest.mark.parametrize("language", ["de", "fr", "cs"])
def test_multi30k_is_aligned_until_fifty_lines_are_shifted(corpora, language):
    sides = [read_lines(corpora / f"multi30k/train.{name}.gz") for name in (language, "en")]
    lengths = np.array([list(map(len, side)) for side in sides]).T
    assert misaligned_stretches(lengths) == []
    for start in range(1000, 29000, 3000):
        shifted = lengths.copy()
        shifted[start : start + 50, 1] = np.roll(lengths[start : start + 50, 1], 1)
        [(first, last)] = misaligned_stretches(shifted)
        assert first < start + 25 < last < first + 120
    lengths[:, 1] = np.roll(lengths[:, 1], 1)
    assert sum(last - first for first, last in misaligned_stretches(lengths)) > 25_000


def test_the_shuffled_stretches_of_the_french_tico19_are_found(corpora):
    config = DataConfig(train=str(corpora / "formats/tico19.en-fr.tmx"), directions="en-fr")
    [bitext] = training_corpus(config)
    lengths = np.array([list(map(len, line)) for line in bitext.lines()])
    np.testing.assert_allclose(misaligned_stretches(lengths), [(462, 747), (1089, 1121)], atol=5)


@pytest.mark.slow
def test_misalignment_is_rarely_a_false_alarm_on_mixed_text(corpora):
    source = f"{corpora}/mix32/train.{{pair}}.{{lang}}.xz"
    corpus = training_corpus(DataConfig(train=source, directions="xx-en"))
    lengths = [np.array([list(map(len, file.read())) for file in b.files]).T for b in corpus]
    alarms = sum(last - first + 1 for own in lengths for first, last in misaligned_stretches(own))
    assert alarms < sum(map(len, lengths)) / 10_000
