import json
import random

import pytest

from gshard_moe.cli import main
from gshard_moe.data.languages import scripts
from tests.commands import settings


def sentences(count, seed=0):
    rng = random.Random(seed)
    words = [rng.choices(range(6), k=rng.randrange(8, 40)) for _ in range(count)]
    return [
        [" ".join(letters[w] * rng.randrange(2, 5) for w in line) for line in words]
        for letters in ("абвгде", "abcdef")
    ]


@pytest.fixture
def check(write, tmp_path, capsys):
    def check(train, test, *flags):
        for split, sides in {"train": train, "test": test}.items():
            for language, lines in zip(("ru", "en"), sides, strict=True):
                write(f"{split}.{language}", "".join(f"{line}\n" for line in lines))
        sources = [f"data.{split}={tmp_path}/{split}.{{lang}}" for split in ("train", "test")]
        main(
            [
                "check",
                "--config=tiny",
                *settings(*sources, "data.directions=ru-en", "data.row_length=64"),
                *flags,
            ]
        )
        return capsys.readouterr().out

    return check


def test_a_clean_corpus_has_no_warnings(check):
    summary = json.loads(check(sentences(600), sentences(5, 1), "--json"))
    entry = summary["directions"]["ru-en"]
    assert summary["warnings"] == []
    assert (entry["train"], entry["dev"], entry["test"], entry["share"]) == (600, 0, 5, 1)
    assert entry["source"]["mean_tokens"] == pytest.approx(23.5, abs=1)
    assert entry["epochs"] == pytest.approx(600 * 32 * 64 / 24.5 / 600, rel=0.1)


def test_planted_faults_are_found(check):
    (ru, en), test = sentences(600), sentences(5, 1)
    en[200:250] = [*en[201:250], en[200]]
    test[1][2] = en[7].upper()
    ru[0], en[0] = ru[1], en[1]
    ru[2], ru[3], ru[4] = en[2], "", "а " * 99
    entry = json.loads(check((ru, en), test, "--json"))["directions"]["ru-en"]
    for key in "duplicates", "copies", "wrong_script", "empty", "too_long", "test_leaked":
        assert entry[key] == 1, key
    [stretch] = entry["misaligned"]
    assert (stretch["first"], stretch["last"]) == pytest.approx((201, 250), abs=12)
    shown = check((ru, en), test)
    assert "look misaligned" in shown and "1 of 5 test pairs" in shown


def test_swapped_sides_are_found(check):
    assert "sides were swapped" in check(sentences(20)[::-1], sentences(5, 1))


def test_scripts():
    assert [scripts(tag) for tag in ("zh", "hi", "sr", "sr-Latn", "qq")] == [
        ("Hani",),
        ("Deva",),
        ("Cyrl", "Latn"),
        ("Latn",),
        (),
    ]
