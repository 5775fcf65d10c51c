"""What a prepared folder holds, and what it takes to add to one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import gshard_moe
from gshard_moe import UserError, check, prepare
from gshard_moe.audit import duplicates
from gshard_moe.data.files import staging
from gshard_moe.data.prepared.folder import Prepared
from gshard_moe.preparation import shard_tasks
from tests.data.samples import table
from tests.preparation.corpus import config, files, first_rows, write_pairs
from tests.stored import in_process

PREPARED = "data.prepared=out"
OUT = Path("out")


@pytest.fixture
def staged(monkeypatch):
    """The names of the user's files that this process reads."""
    names, run = [], staging.Recipe.run

    def noting(recipe, store):
        names.extend(Path(file.name).name for file in recipe.files)
        return run(recipe, store)

    monkeypatch.setattr(staging.Recipe, "run", noting)
    return names


def test_it_has_the_rows_and_the_findings_of_the_cache_and_needs_no_text():
    shown = in_process("prepare", "--config=my.yaml", "--output=out", "--json").stdout
    rows, summary = first_rows(), check(config())
    shutil.rmtree("text")
    np.testing.assert_equal(first_rows(PREPARED), rows)
    assert json.loads(shown) == summary == check(config(PREPARED))
    names = {path.name for path in OUT.iterdir()}
    assert names == {"manifest.json", "rows", "vocabulary", "dev", "test", "notes"}


def test_real_text_takes_under_three_bytes_a_token(corpora):
    text = f"data.train={corpora}/multi30k/train.{{lang}}.gz", "data.directions=de-en"
    prepare(own := gshard_moe.load_config("multi30k", text), "out")
    [bitext] = Prepared.open(own.data.updated(prepared="out"))
    tokens = sum(bitext.findings.counts[f"{side}_tokens"] for side in ("source", "target"))
    assert sum(map(len, files(OUT).values())) < 3 * tokens


def test_a_new_shard_or_source_is_added_without_redoing_the_others(tokenized, staged):
    prepare(config(), "out")
    before = files(OUT, "rows/*")
    tokenized.clear(), staged.clear()
    prepare(config(), "out")
    assert not tokenized and not any(name.startswith("train") for name in staged)

    write_pairs(Path("text/train.fr-en.0"), "fr", 11)
    write_pairs(Path("more"), "de", 7)
    same = "dev: 'text/dev.{pair}.{lang}', test: 'text/test.{pair}.{lang}'"
    both = f"data={{train: ['text/train.{{pair}}.*.{{lang}}', 'more.{{lang}}'], {same}}}"
    summary = prepare(config(both), "out")
    assert not any(name.startswith("train.de") for name in staged)
    assert tokenized == [11, 7] and before.items() < files(OUT, "rows/*").items()
    assert {name: own["train"] for name, own in summary["directions"].items()} == {
        "de-en": 907,
        "fr-en": 191,
    }


def test_a_direction_is_added_unless_runs_could_not_resume(tokenized):
    prepare(config(), "one_target")
    with pytest.raises(UserError, match="would change the tokens of de-en"):
        prepare(config("data.directions=[xx-en, en-de]"), "one_target")
    with pytest.raises(UserError, match="holds fr-en, and this config does not"):
        prepare(config("data.directions=de-en"), "one_target")

    prepare(config("data.directions=[xx-en, en-de]"), "out")
    tokenized.clear()
    prepare(config(wider := "data.directions=[xx-en, en-xx]"), "out")
    assert tokenized == [60, 60, 60]
    assert len(set(first_rows(wider, PREPARED)["target_input"][:, 0].tolist())) == 3


def test_a_set_that_the_folder_lacks_is_named():
    prepare(config(), "out")
    [warning] = check(config(PREPARED, "data.test=text/train.{pair}.a.{lang}"))["warnings"]
    assert "a.{lang} is not in the prepared folder" in warning


def test_a_project_can_be_copied_whole(tmp_path_factory, monkeypatch):
    summary = prepare(config(), "out")
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("moved") / "copy"))
    assert check(config(PREPARED))["directions"] == summary["directions"]


def test_a_given_vocabulary_is_known_by_its_content():
    for size in 400, 410:
        prepare(config(f"data.vocab.size={size}", "data.directions=de-en"), f"v{size}")
    first, second = (f"data.vocab.model={min(Path(x).rglob('*.model'))}" for x in ("v400", "v410"))
    prepare(config(first), "out")
    with pytest.raises(UserError, match=r"prepared with data\.vocab\.model"):
        check(config(second, PREPARED))


def test_a_subset_with_a_weight_of_its_own_is_no_duplicate():
    subset = "{path: 'text/train.{pair}.a.{lang}', weight: 3}"
    both = config(f"data.train=['text/train.{{pair}}.*.{{lang}}', {subset}]")
    assert gshard_moe.clean(both, "out", ["duplicates"])["removed"] == 0


def test_a_plan_has_the_folder_s_rows():
    prepare(config("data.row_length=64"), "out")
    assert gshard_moe.plan(config(PREPARED), "h100:1")["tokens_per_step"] == 8 * 64


def test_a_new_test_set_is_searched_for_without_tokenising(tokenized):
    assert not prepare(config(), "out")["directions"]["fr-en"]["test_leaked"]
    tokenized.clear()
    leaked = Path("text/train.de-en.b.en").read_text().splitlines()[41]
    Path("text/test.fr-en.en").write_text(f"One.\n{leaked.upper()}\nThree.\n")
    [leak] = prepare(config(), "out")["directions"]["fr-en"]["examples"]["test_leaked"]
    assert (leak["line"], leak["in_training"]["line"], tokenized) == (2, 42, [])
    assert leak["in_training"]["file"].endswith("train.de-en.b.en")


@pytest.mark.parametrize("batch_pairs", [10**6, 100])
def test_duplicates_are_found_across_sources_and_batches(batch_pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("GSHARD_MOE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(duplicates, "BATCH_PAIRS", batch_pairs)
    monkeypatch.setattr(shard_tasks, "CHUNK_PAIRS", 10)
    rng = np.random.default_rng(0)
    sources = [
        [(f"Nummer {i}.", f"Number {i}.") for i in rng.integers(500, size=300)] for _ in "ab"
    ]
    for name, pairs in zip("ab", sources, strict=True):
        Path(f"{name}.tsv").write_text(table([("de", "en"), *pairs]))
    both = config("data={train: [a.tsv, b.tsv], directions: [de-en, en-de]}")
    first, distinct = dict.fromkeys(sources[0]), dict.fromkeys(sources[0] + sources[1])
    counts = [own["duplicates"] for own in check(both)["sources"]]
    assert counts == [2 * (300 - len(first)), 2 * (300 - len(distinct) + len(first))]

    gshard_moe.clean(both, "out", ["duplicates"])
    kept = [Path(f"out/source-{i}/train.de-en.de").read_text() for i in (1, 2)]
    assert "".join(kept).splitlines() == [german for german, _ in distinct]


def test_files_that_are_joined_give_the_rows_of_one_file_as_in_earlier_releases(monkeypatch):
    monkeypatch.setattr(shard_tasks, "CHUNK_PAIRS", 70)
    pairs = [(f"Nummer {i}.", f"Number {i}.") for i in range(400)]
    for name, part in {"all": pairs, "part1": pairs[:130], "part2": pairs[130:]}.items():
        Path(f"{name}.tsv").write_text(table([("de", "en"), *part]))
    joined = first_rows("data.train=part*.tsv", "data.join_files=true")
    np.testing.assert_equal(joined, first_rows("data.train=all.tsv"))


def test_local_workers_make_the_same_shards(monkeypatch, tokenized):
    prepare(config(), "out")
    OUT.rename("alone")
    tokenized.clear()
    monkeypatch.setattr(shard_tasks, "_MANY_TO_TOKENIZE", 0)
    monkeypatch.setattr(staging, "_HEAVY_BYTES", 0)
    monkeypatch.setattr("gshard_moe.data.workers._cores", lambda: 2)
    prepare(config(), "out")
    assert files(OUT) == files(Path("alone")) and not tokenized


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (["data.row_length=64"], "prepared with data.row_length: 32"),
        (["data.vocab.size=410"], "prepared with data.vocab.size: 400"),
        (["data.directions=[de-en, en-de]"], "not for all of de-en, en-de"),
        (["data.directions=xx-de"], "no text for xx-de, only for de-en, fr-en"),
        (["data.train=text/dev.{pair}.{lang}"], "was not prepared with .*text/dev"),
        (["data.train=typo/train.{pair}.*.{lang}"], "was not prepared with .*typo/train"),
        (["data.join_files=true"], "another data.join_files"),
        (["data.temperature=[1, 5]"], r"at data.temperature: .* as in \[\[0, 1\], "),
        (["data.prepared=text"], "holds no prepared corpus"),
    ],
)
def test_a_config_that_the_folder_does_not_serve(changes, words):
    prepare(config(), "out")
    with pytest.raises(UserError, match=words):
        check(config(PREPARED, *changes))


def test_only_a_new_or_a_prepared_folder_is_written():
    before = files(Path("text"))
    for output in "text", "my.yaml":
        with pytest.raises(UserError, match="other things"):
            prepare(config(), output)
    assert files(Path("text")) == before
    prepare(config(), "out")
    with pytest.raises(UserError, match=r"prepared with data\.vocab\.size: 400"):
        prepare(config("data.vocab.size=410"), "out")
    manifest = OUT / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"size": 900', '"size": 901'))
    with pytest.raises(UserError, match=r"manifest\.json is damaged"):
        check(config(PREPARED))
