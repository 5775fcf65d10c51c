"""`check` and `clean` on text as people have it: sound text stays, and damaged text is repaired."""

import io
import json
import unicodedata

import numpy as np
import pytest
import sentencepiece

import gshard_moe
from gshard_moe.cli import main
from gshard_moe.data.batching.faults import repaired
from gshard_moe.data.corpus.alignment import misaligned_stretches
from gshard_moe.data.corpus.discovery import training_corpus
from tests.data.samples import ENGLISH, GERMAN, PAIRS, text

RUSSIAN = [
    "Поезд отправляется в восемь часов.",
    "Где находится ближайший колодец?",
    "Соль и перец стоят на столе.",
    "Завтра мы будем красить забор.",
    "Мост закрыт с мая этого года.",
    "Пожалуйста, принеси две свечи.",
]
ROMANISED = [
    "Poezd otpravljaetsja v vosem' časov.",
    "Gde nahoditsja bližajšij kolodec?",
    "Sol' i perec stojat na stole.",
    "Zavtra my budem krasit' zabor.",
    "Most zakryt s maja etogo goda.",
    "Požalujsta, prinesi dve sveči.",
]


@pytest.fixture
def corpus(write, tmp_path):
    def corpus(language, sources, english=ENGLISH, test=None, **data):
        data = {"directions": [f"{language}:en"], "dev": None, "test": None} | data
        for split, sides in {"train": (sources, english), "test": test}.items():
            if sides:
                write(f"{split}.{language}", text(sides[0])), write(f"{split}.en", text(sides[1]))
                data[split] = f"{split}.{{lang}}"
        config = {"extends": "tiny", "data": data | {"row_length": 128}, "train": {"steps": 1}}
        (path := tmp_path / "my.yaml").write_text(json.dumps(config))
        return gshard_moe.load_config(path)

    return corpus


@pytest.fixture
def cleaned(tmp_path):
    def cleaned(config, remove=None):
        summary = gshard_moe.clean(config, tmp_path / "out", remove)
        [bitext] = training_corpus(gshard_moe.load_config(summary["config"]).data)
        return [line[0] for line in bitext.lines()]

    return cleaned


def checked(config):
    summary = gshard_moe.check(config)
    [entry] = summary["directions"].values()
    return entry, summary["warnings"]


def places(entry, kind):
    return [(own["file"].rpartition("/")[2], own["line"]) for own in entry["examples"][kind]]


def garbled(line, encoding="cp1252"):
    return line.encode().decode(f"sloppy-{encoding}")


@pytest.mark.parametrize("language", ["lad", "hoc", "nst"])
def test_a_corpus_s_own_script_is_right(corpus, cleaned, language):
    config = corpus(language, [*ROMANISED, "Да."], [*ENGLISH, "Yes."])
    assert places(checked(config)[0], "wrong_script") == [(f"train.{language}", 7)]
    assert cleaned(config) == ROMANISED


def test_the_identifier_does_not_judge_a_script_that_it_has_not_learnt(corpus, cleaned):
    config = corpus("ru", [*ROMANISED, "Nobody has translated this line yet."], [*ENGLISH, "No."])
    assert any("Latin script" in own and "ru-Latn" in own for own in checked(config)[1])
    assert cleaned(config) == ROMANISED


def test_a_script_that_the_code_names_is_the_only_right_one(corpus, cleaned):
    assert cleaned(corpus("ru-Latn", ROMANISED[:3] + RUSSIAN[3:])) == ROMANISED[:3]


def test_a_side_in_two_scripts_is_reported_and_kept(corpus, cleaned):
    latin = ["Pekar nosi stolicu na mostu.", "Devojčica otvara vrata.", "Pekar nosi stolicu."]
    cyrillic = ["Пекар носи столицу у парку.", "Девојчица отвара Windows.", "Пекар носи врата."]
    config = corpus("sr", latin + cyrillic)
    [warning] = checked(config)[1]
    assert "train.sr is split between scripts: 50% Latin and 50% Cyrillic" in warning
    assert cleaned(config) == latin + cyrillic


def test_japanese_is_not_split(corpus):
    japanese = [
        "ありがとう。",
        "さようなら。",
        "コーヒー",
        "東京駅",
        "電車は八時に出ます。",
        "橋です。",
    ]
    assert checked(corpus("ja", japanese))[1] == []


def test_swapped_pairs_are_no_second_script(corpus, cleaned):
    config = corpus("ru", RUSSIAN[:3] + ENGLISH[3:], ENGLISH[:3] + RUSSIAN[3:])
    entry, warnings = checked(config)
    assert entry["wrong_script"] == 3 and not any("split" in own for own in warnings)
    assert cleaned(config) == RUSSIAN[:3]


def test_leaks_are_found_however_they_are_spelt(corpus, cleaned):
    variants = [
        unicodedata.normalize("NFD", GERMAN[0]),
        "Wo ist der näch\xadste\u200e Brunnen\xa0?",
        "„SALZ & PFEFFER  stehen auf dem Tisch“",
        "Ｗir streichen morgen den Zaun…",
        garbled(GERMAN[4]),
    ]
    others = ["?!", "", "1 + 1"]
    train = [*GERMAN, "…", "1 - 1"], [*ENGLISH, "Well.", "None."]
    config = corpus("de", *train, test=(variants + others, [f"Line {i} here." for i in range(8)]))
    assert checked(config)[0]["test_leaked"] == len(variants)
    assert cleaned(config, ["leaked"]) == train[0][len(variants) :]


def test_other_punctuation_makes_no_duplicate_or_copy(corpus, cleaned):
    german = [*GERMAN, "Tom kommt.", "Tom kommt?", "Tom!"]
    assert cleaned(corpus("de", german, [*ENGLISH, "Tom comes.", "Tom comes?", "Tom."])) == german


def test_a_line_of_invisible_characters_is_empty(corpus):
    entry, _ = checked(corpus("de", [*GERMAN, "\u200b\u200e"], [*ENGLISH, "Nothing."]))
    assert places(entry, "empty") == [("train.de", 7)]


def test_entities_and_garbled_text_are_located_and_repaired(corpus, cleaned, tmp_path):
    damaged = list(GERMAN)
    damaged[0] = "Der Zug f&auml;hrt um&#10;acht Uhr ab."
    damaged[1], damaged[4] = garbled(GERMAN[1]), garbled(GERMAN[4])
    english = [line.replace("&", "&amp;") for line in ENGLISH]
    config = corpus("de", damaged, english)
    entry, warnings = checked(config)
    assert places(entry, "entities") == [("train.de", 1), ("train.en", 3)]
    assert places(entry, "garbled") == [("train.de", 2), ("train.de", 5)]
    assert len(warnings) == 2
    main(["clean", f"--config={tmp_path / 'my.yaml'}", f"--output={tmp_path / 'all'}"])
    after = gshard_moe.load_config(tmp_path / "all/config.yaml")
    assert list(training_corpus(after.data).bitexts[0].lines()) == PAIRS
    listed = map(json.loads, (tmp_path / "all/repaired.jsonl").read_text().splitlines())
    assert [(own["line"], own["source"]) for own in listed] == [
        (i + 1, damaged[i]) for i in (0, 1, 2, 4)
    ]
    assert cleaned(config, ["garbled"]) == [damaged[0], *GERMAN[1:]]


def test_a_pair_is_judged_as_it_is_once_repaired(corpus, cleaned):
    config = corpus("ru", [*map(garbled, RUSSIAN), RUSSIAN[0]], [*ENGLISH, ENGLISH[0]])
    entry, _ = checked(config)
    assert (entry["garbled"], entry["wrong_script"], entry["duplicates"]) == (6, 0, 1)
    assert cleaned(config) == RUSSIAN


def test_xml_keeps_its_escapes_in_every_line(corpus, cleaned):
    german = ["Klicke auf <b>Speichern &amp; Schließen</b>.", "Schreibe &lt;Name&gt;.", *GERMAN[2:]]
    config = corpus("de", german)
    assert checked(config)[0]["entities"] == 0
    assert cleaned(config) == german


@pytest.mark.parametrize(
    ("damaged", "sound"),
    [
        ("It&#39;s &amp;quot;R&amp;D&amp;quot;", 'It\'s "R&D"'),
        ("<b>Caf&eacute; &amp; Bar &#60;3</b>", "<b>Café &amp; Bar &#60;3</b>"),
        ("B&Atilde;&curren;cker", "Bäcker"),
        (garbled("Oggi è qui"), "Oggi è qui"),
        (garbled(garbled("Bäcker")), "Bäcker"),
        (garbled("Wait – 你好"), "Wait – 你好"),
        (garbled("Привет, мир", "cp1251"), "Привет, мир"),
        ("Die Brücke: " + garbled("gesperrt für alle"), "Die Brücke: gesperrt für alle"),
    ],
)
def test_repairs(damaged, sound):
    assert repaired([damaged], in_xml=False) == [sound]


def test_sound_text_is_not_repaired():
    sound = [
        "“Curly” quotes, ﬁ ligatures, ｗｉｄｅ letters，and 10²",
        "https://example.org/?a=1&copy=2&reg=3; AT&T; &brandName;",
        "„Viel Spaß“, »Gruß«, »süß…«",
        "IRMÃ E MÃE, AMANHÃ…",
        "«CAFÉ\xa0», “CAFÉ”, NESTLÉ®, NESCAFÉ™, L’ÉTÉ…",
        "Charlotte Brontë…”",
        "2×½, 5×10², 3 Å², Ø\xa012",
        "MŮŽE PŘÍŠTĚ, VÝŠKA, TĚŽKÝ",
        "Ні, Сі, Рівне, ВІН, Сёмга",
        "√π ≈ 1.77",
    ]
    assert repaired(sound, in_xml=False) == sound


def test_faults_of_a_test_set_are_counted_and_located(corpus):
    sources = ["Eins.", "Zwei.", garbled("Fünf."), "Vier."]
    entry, warnings = checked(corpus("de", GERMAN, test=(sources, ["One.", "", "Five.", "\u200b"])))
    assert places(entry, "test_blank") == [("test.en", 2), ("test.en", 4)]
    assert places(entry, "test_garbled") == [("test.de", 3)]
    assert "2 of 4 test pairs have a blank reference" in warnings[0]
    assert "test.en, line 4" in warnings[0]


def test_unknown_pieces_are_counted_apart_from_bytes(corpus, write):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(GERMAN + ENGLISH),
        model_writer=(model := io.BytesIO()),
        vocab_size=60,
        character_coverage=1,
        minloglevel=2,
    )
    write("given.model", model.getvalue())
    english = [*ENGLISH[:5], "The niña is here."]
    entry, [warning] = checked(corpus("de", GERMAN, english, vocab={"model": "given.model"}))
    assert (entry["source"]["unknown"], entry["target"]["unknown"]) == (0, 1)
    assert entry["target"]["byte_fallback"] == 0
    assert "unknown to the vocabulary" in warning
    entry, _ = checked(corpus("de", GERMAN, english, vocab={"size": 320, "sample_sentences": 2}))
    assert entry["source"]["byte_fallback"] > 0 == entry["source"]["unknown"]


def sentence_lengths(rng, count):
    source_N = rng.lognormal(4, 0.5, count)
    return np.c_[source_N, source_N * rng.lognormal(0, 0.1, count)].astype(int) + 1


def test_a_list_of_names_is_aligned_unless_it_is_shifted():
    rng = np.random.default_rng(0)
    length_N2 = sentence_lengths(rng, 2000)
    length_N2[1000:1060] = rng.lognormal(2.5, 0.6, (60, 2)) + 1  # names are replaced, not rendered
    assert misaligned_stretches(length_N2) == []
    length_N2[1000:1060, 1] = np.roll(length_N2[1000:1060, 0], 2)
    [stretch] = misaligned_stretches(length_N2)
    assert stretch == pytest.approx((1001, 1060), abs=10)


def test_a_shifted_file_is_found_where_neighbours_are_alike():
    rng = np.random.default_rng(0)
    length_N2 = sentence_lengths(rng, 2000)
    length_N2[:300] = np.repeat(length_N2[:100], 3, axis=0)
    assert misaligned_stretches(length_N2) == []
    length_N2[:, 1] = np.roll(length_N2[:, 1], 1)
    assert misaligned_stretches(length_N2) == [(1, 2000)]
