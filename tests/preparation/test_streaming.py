"""Training from a prepared folder, on a disk and in buckets."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import gshard_moe
from gshard_moe import RunError, UserError, prepare
from gshard_moe.data.prepared.stream import TrainingRows
from gshard_moe.runs.record import Record
from tests.bucket import FAULTS
from tests.preparation.corpus import config, first_rows, rows_of, write_pairs
from tests.released import observe
from tests.stored import in_process, training_rows
from tests.training.small_runs import losses

PREPARED = "data.prepared=out"
SOURCE = "path: 'text/train.{pair}.*.{lang}'"


def test_a_run_needs_only_the_folder_and_learns_as_from_the_text(tmp_path, monkeypatch, caplog):
    Path("text/train.de-en.d.de").write_text(f"\n{'1' * 99}\n")
    Path("text/train.de-en.d.en").write_text("Empty.\nLong.\n")
    gshard_moe.train(config(), "from_text")
    scores = gshard_moe.evaluate("from_text")
    prepare(config(), "out")
    shutil.rmtree("text")
    (tmp_path / "job").mkdir()
    shutil.move("my.yaml", "job")
    monkeypatch.chdir("job")
    monkeypatch.setenv("GSHARD_MOE_CACHE", str(tmp_path / "cache"))

    gshard_moe.train(config("data.prepared=../out", "train.steps=3"), "run")
    gshard_moe.train(gshard_moe.load_run_config(None, ["train.steps=6"], workdir="run"), "run")
    assert losses(Path("run")) == losses(tmp_path / "from_text")
    assert gshard_moe.evaluate("run")["mean_chrf"] == scores["mean_chrf"]
    assert "1,080 pairs; skipped 1 empty and 1 longer" in caplog.text
    assert "has changed" not in caplog.text and not (tmp_path / "cache/rows").exists()
    with pytest.raises(UserError, match=r"typo/test"):
        gshard_moe.evaluate("run", overrides=["data.test=typo/test.{pair}.{lang}"])


def test_a_released_run_moves_to_a_prepared_folder():
    with observe.in_copy("c5eb914"):
        in_process("prepare", "--workdir=adamw", "--output=out")
        run = Record.open("adamw")
        expected = training_rows(run.config, run.vocabulary).load(np.arange(50))
        shutil.rmtree("text")
        with gshard_moe.Trainer(run.config_with([PREPARED]), "adamw") as trainer:
            np.testing.assert_equal(trainer._rows(trainer.last_step).load(np.arange(50)), expected)


def test_a_config_may_leave_all_of_the_data_to_the_folder():
    prepare(config(), "out")
    Path("my.yaml").rename("full.yaml")
    Path("my.yaml").write_text("data: {prepared: out, batch_rows: 8}")
    found = first_rows()
    Path("full.yaml").rename("my.yaml")
    np.testing.assert_equal(found, first_rows())


@pytest.mark.slow
def test_a_model_is_fine_tuned_on_a_folder_that_was_prepared_for_it(trained):
    Path("my.yaml").write_text(
        "data: {directions: de-fr, train: 'more.{lang}', vocab: {size: 660}}\n"
        "train: {steps: 2, log_every: 1, eval_every: 0}"
    )
    write_pairs(Path("more"), "de", 100, "fr")
    own = gshard_moe.load_run_config("my.yaml", init_from=trained)
    prepare(own, "own_tokens"), prepare(own, "out", init_from=trained)
    prepare(own, "out", init_from=trained)  # which must not grow the vocabulary twice
    gshard_moe.train(own, "from_text", init_from=trained)
    Path("more.de").unlink()
    gshard_moe.train(own.updated(data=own.data.updated(prepared="out")), "run", init_from=trained)
    assert losses(Path("run")) == losses(Path("from_text"))
    with pytest.raises(UserError, match=r"serves data\.vocab\.size"):
        wrong = own.updated(data=own.data.updated(prepared="own_tokens"))
        gshard_moe.train(wrong, "refused", init_from=trained)


def shares(first, last, *overrides):
    """Of German among the pairs of these steps."""
    rows = rows_of(PREPARED, "train.steps=1000", *overrides)
    number_R = np.arange(8 * (first - 1), 8 * last)
    names = [rows.locate(n)[1] for n in number_R.tolist()]
    sizes = {name: len(np.load(f"out/{name}")) for name in set(names)}
    is_german_R = [sizes[name] > 60 for name in names]  # a French shard has 60 pairs
    return np.average(is_german_R, weights=rows.load(number_R)["target_segment"].max(1))


def test_the_mix_changes_without_preparing_again():
    prepare(config(), "out")
    shutil.rmtree("text")
    assert shares(1, 50, "data.directions=fr-en") == 0
    natural = shares(1, 100, "data.temperature=1")
    flat = shares(1, 100, "data.temperature=1000")
    assert (natural, flat) == pytest.approx((5 / 6, 1 / 2), abs=0.02)
    sources = f"[{{{SOURCE}, directions: de-en}}, {{{SOURCE}, directions: fr-en, weight: 5}}]"
    weighted = shares(1, 100, "data.temperature=1", f"data.train={sources}")
    assert weighted == pytest.approx(flat, abs=0.02)

    schedule = "data.temperature=[[100, 1], [500, 3]]"
    assert shares(1, 100, schedule) == natural
    for first, temperature in (270, 2), (600, 3):
        constant = shares(1, 100, f"data.temperature={temperature}")
        assert shares(first, first + 60, schedule) == pytest.approx(constant, abs=0.02)


def test_a_source_is_used_from_its_first_step_to_its_last_at_any_batch_size(monkeypatch):
    german, french = (f"{SOURCE}, directions: {name}" for name in ("de-en", "fr-en"))
    sources = f"data.train=[{{{german}, last_step: 4}}, {{{french}, first_step: 4}}]"
    batches, load = [], TrainingRows.load

    def noting(rows, numbers):
        batches.append({rows.locate(n)[0] for n in numbers.ravel().tolist()})
        return load(rows, numbers)

    monkeypatch.setattr(TrainingRows, "load", noting)
    gshard_moe.train(config(sources, "train.steps=2"), "run")
    gshard_moe.train(config(sources, "data.batch_rows=4"), "run")
    assert batches == [{0}, {0}, {0}, {0, 1}, {1}, {1}]
    with pytest.raises(UserError, match=r"No source of data\.train has text at step 5"):
        gshard_moe.check(config(f"data.train={{{SOURCE}, last_step: 4}}"))


DAMAGE = {
    "gone": Path.unlink,
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "one bit": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x80"),
    "swapped": lambda path: shutil.copy(max(path.parent.iterdir()), path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_named_and_is_the_only_one_to_be_made_again(damage, tokenized):
    prepare(config(), "out")
    sound, shard = first_rows(PREPARED, count=2000), min(Path("out/rows").iterdir())
    DAMAGE[damage](shard)
    with pytest.raises(RunError, match=f"{shard} is damaged or missing"):
        first_rows(PREPARED, count=2000)
    tokenized.clear()
    prepare(config(), "out")
    np.testing.assert_equal(first_rows(PREPARED, count=2000), sound)
    assert len(tokenized) == 1


@pytest.mark.parametrize("pattern", ["test/*.en", "vocabulary/*/*.model"])
def test_the_other_files_have_checksums_too(pattern, tmp_path, monkeypatch):
    prepare(config(), "out")
    path = min(Path("out").glob(pattern))
    path.write_bytes(path.read_bytes().replace(b"a", b"b", 1))
    monkeypatch.setenv("GSHARD_MOE_CACHE", str(tmp_path / "cache"))
    with pytest.raises(RunError, match=f"{path} is damaged"):
        gshard_moe.train(config(PREPARED), "run")


def test_a_host_reads_only_its_own_rows_from_a_bucket_that_misbehaves(store, bucket):
    for path in Path("text").iterdir():
        store.put(f"{bucket}/{path}", path.read_bytes())
    text = f"data={{train: '{bucket}/text/train.{{pair}}.*.{{lang}}', directions: de-en}}"
    prepare(config(text), f"{bucket}/out")
    rows, own = rows_of(text, f"data.prepared={bucket}/out"), np.array([2, 3])
    expected = first_rows("data.directions=de-en", count=80)["target"].reshape(10, 8, -1)[:, own]
    store.served.clear()
    np.testing.assert_equal([batch["target"] for batch in rows.batches(own, 0, 10)], expected)
    assert sum(size for _, size in store.served) == 20 * (2 * 32 * 2 + 4)

    with store.failing(FAULTS) as dealt:
        np.testing.assert_equal(rows.load(np.arange(8))["target"][own], expected[0])
    assert len(dealt) == len(FAULTS)
    name = f"{bucket}/out/{rows.locate(0)[1]}"
    store.put(name, b"cut")
    with pytest.raises(RunError, match=f"{name} is damaged"):
        rows.load(np.arange(8))
