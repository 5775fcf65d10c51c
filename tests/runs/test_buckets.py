"""Buckets through the real clients, in this process. tests/cluster has whole runs in one."""

import itertools
import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe.config import DataConfig
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.errors import RunError, UserError
from gshard_moe.runs.checkpoints import Checkpoints, CheckpointWriter
from gshard_moe.storage import lock
from gshard_moe.storage.buckets import upload
from gshard_moe.storage.paths import as_path
from gshard_moe.storage.writes import new_folder, reporting_write_errors
from tests.bucket import FAULTS

NOISE = np.random.default_rng(0).integers(2**30, size=5000, dtype=np.int32)
SHAPES = {"weights": {"w": jnp.asarray(NOISE)}}


def pairs(source, directions="de-en"):
    corpus = training_corpus(DataConfig(train=source, directions=directions))
    return {str(bitext.direction): list(bitext.lines()) for bitext in corpus}


def saved(bucket, steps):
    writer = CheckpointWriter(as_path(bucket), keep=2)
    for step in steps:
        writer.save(step, "digest", weights={"w": jnp.asarray(NOISE + step)})
    writer.wait()
    return writer


def test_a_process_sees_the_checkpoints_that_others_write_and_remove(store, bucket):
    reader = Checkpoints(as_path(bucket))
    store.put(f"{bucket}/1/commit_success.txt", b"")
    assert reader.select("latest") == [1]
    store.put(f"{bucket}/2/commit_success.txt", b"")
    del store.blobs[f"{bucket}/1/commit_success.txt".removeprefix("gs://")]
    assert reader.select("all") == [2]


def test_a_file_that_is_being_replaced_is_read_whole(store, bucket):
    versions, done = [b"short", b"a longer version"], threading.Event()
    store.put(f"{bucket}/file", versions[0])

    def replace():
        for content in itertools.cycle(versions):
            if done.wait(0.0005):
                return
            store.put(f"{bucket}/file", content)

    (writer := threading.Thread(target=replace)).start()
    try:
        assert {(as_path(bucket) / "file").read_bytes() for _ in range(100)} == set(versions)
    finally:
        done.set()
        writer.join()


def test_an_installed_tensorflow_does_not_take_over(store, bucket, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was used')")
    store.put(f"{bucket}/file", b"")
    program = (
        "import sys; from etils import epath; from gshard_moe.storage.paths import as_path; "
        "epath.Path('.').exists(); as_path(sys.argv[1]); assert epath.Path(sys.argv[1]).exists()"
    )
    subprocess.run([sys.executable, "-c", program, f"{bucket}/file"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--workdir=gs://rnus/a", "There is no bucket gs://rnus."),
        ("--workdir=gs://My Runs/a", "There is no bucket"),
        ("--workdir=gs://", "There is no bucket"),
        ("--workdir=gs://private/a", "denies access"),
        ("--workdir=gs://read-only/a", "denies access"),
        ("--workdir=gs://runs/lr[0.1]", "'[' has a meaning"),
        ("--set=data.train=gs://rnus/t.{lang}", "There is no bucket gs://rnus."),
        ("--set=data.train=gs://private/t.{lang}", "or no right to read it"),
        ("--set=data={train: 'gs://unlisted/t.{lang}', directions: xx-en}", "denies access"),
        ("--config=gs://rnus/my.yaml", "There is no bucket gs://rnus."),
    ],
)
def test_a_wrong_bucket_is_named(store, refusal, tmp_path, flag, words):
    assert words in refusal("train", "--config=tiny", f"--workdir={tmp_path}/run", flag)


def test_a_corpus_is_listed_and_fetched_anew_when_it_changes(store, bucket):
    for name, text in ("de-en.de", b"eins"), ("de-en.en", b"one"), ("en-fr.fr", b"un"):
        store.put(f"{bucket}/t.{name}", text)
    store.put(f"{bucket}/t.en-fr.en", b"one")
    found = pairs(f"{bucket}/t.{{pair}}.{{lang}}", "xx-en")
    assert found == {"de-en": [("eins", "one")], "fr-en": [("un", "one")]}
    store.put(f"{bucket}/t.de-en.de", b"Eins")  # of the same size, in the same second
    assert pairs(f"{bucket}/t.{{pair}}.{{lang}}") == {"de-en": [("Eins", "one")]}


@pytest.mark.parametrize("over_http", [False, True])
def test_a_missing_file_may_be_forbidden(store, over_http):
    store.put("gs://unlisted/t.en-de.de", b"eins"), store.put("gs://unlisted/t.en-de.en", b"one")
    source = "gs://unlisted/t.{pair}.{lang}"
    if over_http:
        source = (
            f"http://{store.address}/download/storage/v1/b/unlisted/o/t.{{pair}}.{{lang}}?alt=media"
        )
    assert pairs(source) == {"de-en": [("eins", "one")]}
    with pytest.raises(UserError, match=r"t\.fr-en\.fr.* \(or no right to read it\)"):
        pairs(source, "fr-en")


@pytest.mark.slow
def test_checkpoints_outlast_refusals_and_cut_connections(store, bucket):
    faults = (x for fault in itertools.cycle(FAULTS) for x in (*[None] * 12, fault))
    with store.failing(faults) as dealt:
        writer = saved(bucket, [1, 2, 3])
        step, found = writer.resume("digest", **SHAPES)
    assert step == 3 and (found["weights"]["w"] == NOISE + 3).all()
    assert {name.partition("/")[0] for name in store.files(bucket)} == {"2", "3"}
    assert set(dealt) == set(FAULTS)


def test_a_damaged_checkpoint_is_set_aside_and_an_unfinished_one_cleared(store, bucket):
    writer = saved(bucket, [1, 2])
    store.put(f"{bucket}/3/weights/half", b"")
    before = store.files(f"{bucket}/2")
    largest = max(before, key=lambda name: len(before[name]))
    store.put(f"{bucket}/2/{largest}", before[largest][:100])
    assert writer.resume("digest", **SHAPES)[0] == 1
    assert {name.partition("/")[0] for name in store.files(bucket)} == {"1", "damaged-2-1"}
    assert store.files(f"{bucket}/damaged-2-1").keys() == before.keys()


def test_a_bucket_that_stays_down_is_explained(store, bucket, monkeypatch):
    path = as_path(bucket) / "file"
    monkeypatch.setattr("gcsfs.retry.is_retriable", lambda _: False)  # or it takes half a minute
    for fault in 503, "no answer":
        with (
            store.failing(itertools.repeat(fault)),
            pytest.raises(RunError, match="does not answer"),
            reporting_write_errors(path),
        ):
            path.write_bytes(b"")


def test_the_lease_keeps_a_second_trainer_out(store, bucket, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.5)
    with lock.locked(as_path(bucket)) as check:
        with pytest.raises(UserError, match="Another process"), lock.locked(as_path(bucket)):
            pass
        check()
    assert not store.files(bucket)


@pytest.fixture
def half_uploaded(bucket, monkeypatch):
    def interrupted(local, target):
        upload(local / "first", target / "first")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("gshard_moe.storage.writes.upload", interrupted)
        with pytest.raises(KeyboardInterrupt), new_folder(bucket) as folder:
            (folder / "first").write_bytes(b"1")
            (folder / "second").write_bytes(b"2")


def test_a_folder_that_was_left_unfinished_is_written_again(store, bucket, half_uploaded):
    assert store.files(bucket)["first"] == b"1"
    with new_folder(bucket) as folder:
        (folder / "whole").write_bytes(b"a")
    assert store.files(bucket) == {"whole": b"a"}


def test_an_unfinished_folder_with_a_users_file_is_left_alone(store, bucket, half_uploaded):
    store.put(f"{bucket}/notes/mine.txt", b"mine")
    before = store.files(bucket)
    with pytest.raises(UserError, match="exists already"), new_folder(bucket):
        pass
    assert store.files(bucket) == before


def test_without_a_bucket_no_network_error_is_blamed_on_one():
    program = (
        "import requests; from gshard_moe.storage.buckets import explaining_buckets\n"
        "with explaining_buckets(): raise requests.ConnectionError('of a plug-in')"
    )
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert errors.endswith("ConnectionError: of a plug-in\n")
