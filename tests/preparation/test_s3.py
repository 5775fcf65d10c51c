"""Corpora and prepared folders in S3, which moto serves on loopback."""

import os
from pathlib import Path

import numpy as np
import pytest
from moto.server import ThreadedMotoServer

from gshard_moe import RunError, prepare
from gshard_moe.storage import buckets, lock
from gshard_moe.storage.paths import as_path
from tests.preparation.corpus import config, first_rows, rows_of


@pytest.fixture(scope="module", autouse=True)
def _s3():
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    os.environ.update(
        AWS_ENDPOINT_URL="http://{}:{}".format(*server.get_host_and_port()),
        AWS_ACCESS_KEY_ID="made-up",
        AWS_SECRET_ACCESS_KEY="made-up",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_DEFAULT_REGION="us-east-1",
    )
    buckets.client("s3://").mkdir("corpora")
    yield
    server.stop()


def test_a_corpus_is_prepared_and_streamed_there(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3)
    buckets.upload(Path("text"), as_path("s3://corpora/text"))
    text = "data={train: 's3://corpora/text/train.{pair}.*.{lang}', directions: de-en}"
    prepare(config(text), "s3://corpora/out")
    rows = rows_of(text, "data.prepared=s3://corpora/out")
    np.testing.assert_equal(rows.load(np.arange(20)), first_rows("data.directions=de-en", count=20))
    assert not as_path("s3://corpora/out/staged").exists()

    shard = as_path(f"s3://corpora/out/{rows.locate(0)[1]}")
    for damage in lambda: shard.write_bytes(b"cut"), shard.unlink:
        damage()
        with pytest.raises(RunError, match=f"{shard} is damaged or missing"):
            rows.load(np.arange(1))


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--workdir=s3://corpora/run", "Orbax keeps no checkpoints in S3"),
        ("--set=data.prepared=s3://corpra/out", "There is no bucket s3://corpra."),
        ("--set=data.train=s3://corpora/no.{lang}", "no file s3://corpora/no."),
    ],
)
def test_refusals(refusal, flag, words):
    assert words in refusal("train", "--config=my.yaml", "--set=data.directions=de-en", flag)
