"""A run whose corpus and folder are in a bucket, from its first start to its exports."""

import itertools
import json
import uuid

import numpy as np
import pytest

from gshard_moe import load_config
from gshard_moe.data.corpus.discovery import training_corpus
from tests.bucket import FAULTS
from tests.cluster.running import await_steps, finish, train
from tests.commands import metrics, settings
from tests.small import assert_trees_close
from tests.stored import call, weights

pytestmark = pytest.mark.slow

SHORT_LEASE = "from gshard_moe.storage import lock\nlock.LEASE_SECONDS = 9\n"
STEPS = 20


@pytest.fixture(scope="module")
def corpus(store):
    folder = f"gs://read-only/{uuid.uuid4().hex}"
    [bitext] = training_corpus(load_config("tiny", ["data.directions=de-en"]).data)
    pairs = list(bitext.lines())
    for split, own in ("train", pairs[3:]), ("test", pairs[:3]):
        for language, side in zip(("de", "en"), zip(*own, strict=True), strict=True):
            store.put(f"{folder}/{split}.{language}", "\n".join(side).encode())
    sets = f"train: '{folder}/train.{{lang}}', test: '{folder}/test.{{lang}}', dev: []"
    return settings(f"data={{directions: xx-en, {sets}}}", "decode.max_length=4")


@pytest.fixture(scope="module")
def run(store, corpus, launch, tmp_path_factory):
    """Two processes train, keep a second trainer out, are killed, and resume amid faults."""
    folder = f"gs://runs/{uuid.uuid4().hex}"
    (plugin := tmp_path_factory.mktemp("lease") / "short_lease.py").write_text(SHORT_LEASE)
    flags = *corpus, f"--plugin={plugin}"
    processes = launch(*train(folder, STEPS), *flags, count=2)
    await_steps(processes[0], 12)  # by when checkpoint 5 is whole
    with store.lock:
        for process in processes:
            process.kill()
            process.wait()

    every_so_often = (x for fault in itertools.cycle(FAULTS) for x in (*[None] * 150, fault))
    with store.failing(every_so_often) as dealt:
        [(_, log), _] = finish(launch(*train(folder, STEPS), *flags, count=2))
    assert "lease to run out" in log and "Resuming from step" in log and "Traceback" not in log
    assert set(dealt) == set(FAULTS)
    return folder


@pytest.fixture(scope="module")
def local(corpus, tmp_path_factory):
    """The same run on a disk, and never interrupted."""
    folder = tmp_path_factory.mktemp("local")
    call(*train(folder, STEPS), *corpus)
    return folder


def test_a_killed_run_ends_as_one_on_a_disk(store, run, local):
    files = store.files(run)
    lines = list(map(json.loads, files["metrics.jsonl"].splitlines()))
    for name in "step", "loss":
        curves = ([line[name] for line in own] for own in (lines, metrics(local)))
        np.testing.assert_allclose(*curves, rtol=1e-5)
    assert_trees_close(weights(run), weights(local))
    kept = {name.split("/")[1] for name in files if name.startswith("checkpoints/")}
    assert kept == {"10", "15", "20"} and ".trainer.lock" not in files


def test_a_second_trainer_is_refused(store, bucket, corpus, launch, tmp_path, monkeypatch):
    (tmp_path / "short_lease.py").write_text(SHORT_LEASE)
    arguments = *train(bucket, 10**6), *corpus, f"--plugin={tmp_path}/short_lease.py"
    arguments += ("--set=train={log_every: 50, checkpoint_every: 999999}",)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", f"{bucket}-programs")
    [first] = launch(*arguments)
    await_steps(first, 1)
    [(_, log)] = finish(launch(*arguments), 2)
    assert "Another process is using" in log
    first.terminate()
    finish([first], 143)
    assert any(name.endswith("/commit_success.txt") for name in store.files(bucket))
    assert any(name.startswith("jit__update") for name in store.files(f"{bucket}-programs"))


def test_eval_translate_and_report(store, run, local, bucket, capsys, refusal):
    call("eval", f"--workdir={local}")
    expected = (local / f"eval/{STEPS}/test/de.en.txt").read_bytes()
    call("eval", f"--workdir={run}")
    assert store.files(run)[f"eval/{STEPS}/test/de.en.txt"] == expected

    source = load_config(f"{run}/config.yaml").data.test[0].path.format(lang="de")
    call("translate", f"--workdir={run}", f"--input={source}", f"--output={bucket}/out.en")
    assert store.files(bucket) == {"out.en": expected}
    call("report", f"--workdir={run}")
    assert capsys.readouterr().out.endswith(f"{run}/report.html\n")
    assert b"de-en" in store.files(run)["report.html"]

    for flags, words in [
        ([f"--input={bucket}/none"], f"No file {bucket}/none"),
        ([f"--input={source}", "--output=gs://read-only/out"], "denies access"),
        ([f"--input={source}", f"--output={run}/run.json"], "belongs to the run"),
        ([f"--input={source}", f"--output={bucket}"], "must be a file"),
        ([f"--input={bucket}/out.en", f"--output={bucket}/out.en"], "would overwrite the input"),
    ]:
        assert words in refusal("translate", f"--workdir={run}", *flags)


def test_resize_export_and_fine_tune(store, run, local, bucket, tmp_path, refusal):
    for command, flag in ("resize", "--num_experts=16"), ("export", "--average_last=2"):
        call(command, f"--workdir={run}", f"--output={bucket}/{command}", flag)
        call(command, f"--workdir={local}", f"--output={tmp_path}/{command}", flag)
        assert_trees_close(weights(f"{bucket}/{command}"), weights(tmp_path / command))
        assert "already holds" in refusal(command, f"--workdir={run}", f"--output={run}", flag)
    call("train", f"--init_from={run}", f"--workdir={bucket}/tuned", "--steps=2", "--profile")
    files = store.files(f"{bucket}/tuned")
    assert "checkpoints/2/commit_success.txt" in files
    assert any(name.endswith(".xplane.pb") for name in files)


def test_import_in_two_processes_and_export_to_a_library(store, bucket, launch, tmp_path, refusal):
    from tests.convert.public_models import make

    make("t5", source := tmp_path / "t5")
    finish(launch("import", f"--source={source}", f"--output={bucket}/run", count=2))
    call("import", f"--source={source}", f"--output={tmp_path}/run")
    assert_trees_close(weights(f"{bucket}/run"), weights(tmp_path / "run"), 0)

    export = "export", f"--workdir={bucket}/run", "--format=transformers"
    finish(launch(*export, f"--output={bucket}/out", count=2))
    call(*export, f"--output={tmp_path}/out")
    assert store.files(f"{bucket}/out") == {p.name: p.read_bytes() for p in tmp_path.glob("out/*")}
    assert "exists already" in refusal(*export, f"--output={bucket}/out")
