import csv
import importlib.util

import pytest
import sacrebleu
from sacrebleu.tokenizers import tokenizer_spm

from gshard_moe.config import Direction
from gshard_moe.data.files.lines import read_lines
from gshard_moe.data.tokenizers.pieces import train_pieces
from gshard_moe.errors import UserError
from gshard_moe.evaluation.summary import resource_tiers
from gshard_moe.metrics.scores import Bleu, Chrf, SpBleu, bleu_tokenizer


@pytest.mark.slow
def test_reproduces_wmt22(corpora):
    folder = corpora / "wmt22"
    rows = list(
        csv.DictReader((folder / "expected_scores.tsv").read_text().splitlines(), delimiter="\t")
    )
    assert len(rows) == 20
    scores = {}
    for row in sorted(rows, key=lambda row: row["metric"]):
        key = pair, system, refs = row["pair"], row["system"], row["refs"]
        if key not in scores:
            language, stem = pair[3:], f"generaltest2022.{pair}"
            paths = sorted(folder.glob(f"{stem}.ref.{'*' if refs == 'all' else refs}.{language}"))
            scorer = Bleu(language, {"ja": "char"}, read_lines(paths[0]))  # as WMT did
            hypotheses = list(read_lines(folder / f"{stem}.hyp.{system}.{language}"))
            references = list(zip(*map(read_lines, paths), strict=True))
            scores[key] = {
                "bleu": scorer(hypotheses, references),
                "chrf": Chrf(0)(hypotheses, references),
            }
            assert f"tok:{row['bleu_tokenizer']}|" in scorer.signature
        assert scores[key][row["metric"]] == pytest.approx(float(row["recomputed"]), abs=1e-9)


@pytest.mark.parametrize(
    ("language", "reference", "tokenizer"),
    [
        ("zh", "我们明天去学校。", "zh"),
        ("zho_Hans", "在 Mozilla Firefox 中打开<b>%1$s</b>", "zh"),
        ("zh-TW", "我們明天去學校。", "zh"),
        ("lzh", "學而時習之", "zh"),
        ("ja", "明日は学校に行きます。", "ja-mecab"),
        ("ko", "내일 학교에 갑니다.", "ko-mecab"),
        ("th", "พรุ่งนี้ฉันไปโรงเรียน", "char"),
        ("km", "ខ្ញុំទៅសាលារៀន", "char"),
        ("lo", "ຂ້ອຍໄປໂຮງຮຽນ", "char"),
        ("my", "ကျောင်းသွားမယ်", "char"),
        ("bo", "སློབ་གྲྭར་འགྲོ་གི་རེད།", "char"),
        ("ii", "ꆈꌠꁱꂷ", "char"),
        ("nod", "ᨣᩤᩴᨾᩮᩬᩥᨦ", "char"),
        ("jv", "ꦲꦏ꧀ꦱꦫꦗꦮ", "char"),
        ("jv", "Aku lunga menyang sekolah.", "13a"),
        ("zh-Latn", "Wǒmen míngtiān qù xuéxiào.", "13a"),
        ("de", "Wir gehen morgen zur Schule.", "13a"),
        ("en", "The temple Kinkaku-ji (金閣寺) is in Kyoto. 😀😀😀😀😀", "13a"),
        ("en", "Ｗｉｄｅ ｌｅｔｔｅｒｓ", "13a"),
        ("hi", "हम कल स्कूल जाएंगे।", "13a"),
        ("ar", "سنذهب إلى المدرسة غدا.", "13a"),
        ("en", "1 2 3", "13a"),
    ],
)
def test_the_tokenizer_follows_the_script(language, reference, tokenizer):
    assert bleu_tokenizer([reference], language) == bleu_tokenizer([reference], "tgt") == tokenizer


def test_the_language_tells_whose_han_characters_they_are():
    found = [
        bleu_tokenizer(["2019年3月4日月曜日"], name) for name in ("ja", "jpn_Jpan", "zh", "tgt")
    ]
    assert found == ["ja-mecab", "ja-mecab", "zh", "zh"]


@pytest.mark.parametrize(
    ("language", "text", "module"), [("ja", "ねこ", "ipadic"), ("ko", "고양이", "mecab_ko")]
)
def test_mecab_is_used_or_asked_for(language, text, module):
    if importlib.util.find_spec(module):
        (bleu := Bleu(language, {}, [text]))([text], [[text]])
        assert f"tok:{language}-mecab" in bleu.signature
    else:
        with pytest.raises(UserError, match=rf"sacrebleu\[{language}\]"):
            Bleu(language, {}, [text])


def test_any_of_several_references_may_match():
    texts = ["a b c d", "e f g h"], [["w x y z", "a b c d"], ["e f g h"]]
    assert (Bleu("en", {}, [])(*texts), Chrf(0)(*texts)) == pytest.approx((100, 100))


HYPOTHESES = ["A dog runs, fast.", "", "  两只猫 sit on the ｍat\u00a0 ", "Ein Mann fährt Rad!"]
REFERENCES = [
    ["A dog runs very fast.", "The dog runs, fast."],
    ["Nothing"],
    ["两只猫 sit on a mat\t"],
    ["Ein Mann fährt Fahrrad!", "Der Mann fährt Rad."],
]
STREAMS = [[own[0] for own in REFERENCES], [[*own, None][1] for own in REFERENCES]]


def test_chrf_plus_plus_is_sacrebleus():
    expected = sacrebleu.corpus_chrf(HYPOTHESES, STREAMS, word_order=2)
    assert expected.name == "chrF2++"
    assert Chrf(2)(HYPOTHESES, REFERENCES) == expected.score
    assert Chrf(0)(HYPOTHESES, REFERENCES) != expected.score


def test_spbleu_is_sacrebleus_with_the_same_model(tmp_path, monkeypatch):
    model = tmp_path / "models" / "flores200sacrebleuspm"  # where sacreBLEU keeps its download
    model.parent.mkdir()
    model.write_bytes(train_pieces(STREAMS[0], 330))
    monkeypatch.setattr(tokenizer_spm, "SACREBLEU_DIR", str(tmp_path))
    monkeypatch.setattr(tokenizer_spm, "download_file", lambda *_: pytest.fail("a download"))
    expected = sacrebleu.corpus_bleu(HYPOTHESES, STREAMS, tokenize="flores200").score
    assert SpBleu(model)(HYPOTHESES, REFERENCES) == expected
    assert 0 < expected != Bleu("en", {}, [])(HYPOTHESES, REFERENCES)


def test_tiers_are_thirds_by_size():
    sizes = {Direction(f"l{size}", "en"): size for size in (5, 60, 1, 40, 2, 30)}
    assert list(resource_tiers(sizes).values()) == ["mid", "high", "low", "high", "low", "mid"]


@pytest.mark.parametrize(("tokenizer", "warns"), [("13a", True), ("none", False)])
def test_sacrebleu_may_warn_of_tokenised_text(tokenizer, warns, caplog):
    Bleu("en", {"en": tokenizer}, [])(["A dog ."] * 100, [["A dog ."]] * 100)
    assert ("detokenize" in caplog.text) == warns
