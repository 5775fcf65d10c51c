import json
import os
import shutil
import subprocess
import sys
import threading

import jax
import pytest

import gshard_moe
from gshard_moe.cli import main
from gshard_moe.cluster import gpus
from gshard_moe.doctor import corpus, exchange, kernels, storage
from gshard_moe.doctor.checks import checked
from gshard_moe.hardware import chips
from gshard_moe.kernels import grouped
from gshard_moe.models import VocabSizes
from gshard_moe.sharding import make_mesh
from gshard_moe.storage.buckets import upload
from gshard_moe.storage.paths import as_path
from gshard_moe.training.step import TrainStep
from tests.cluster.running import finish, train
from tests.commands import argv, free_address
from tests.parity import device_for
from tests.stored import contents

pytestmark = pytest.mark.eight_devices

CHECKS = [
    "processes",
    "devices",
    "config",
    "mesh",
    "memory",
    "all-to-all",
    "kernels",
    "workdir",
    "corpus",
    "disk",
    "input",
]


def program(*overrides, mesh=None, devices=None):
    config = gshard_moe.load_config("tiny", overrides)
    return TrainStep(config, VocabSizes(640), make_mesh(mesh, num_experts=8, devices=devices))


def problems(capsys, *flags):
    with pytest.raises(SystemExit) as stopped:
        main(["doctor", "--config=tiny", "--json", *map(str, flags)])
    assert stopped.value.code == 1
    findings = json.loads(capsys.readouterr().out)
    return {x["check"]: x["text"] for x in findings if x["status"] == "failed"}


def test_all_is_well_and_nothing_changes(run_copy, capsys):
    before = contents(run_copy)
    main(["doctor", f"--workdir={run_copy}"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines] == [["ok", name] for name in CHECKS]
    assert "a run to resume" in lines[2] and contents(run_copy) == before


def test_every_fault_is_named_at_once(store, capsys, monkeypatch):
    monkeypatch.setattr(gpus, "visible_gpus", lambda: ["a"])
    flags = "--mesh=data=3", "--workdir=gs://read-only/run", "--set=data.dev=missing.{lang}"
    found = problems(capsys, *flags)
    assert found.keys() == {"devices", "mesh", "workdir", "corpus"}
    assert ".[cuda]" in found["devices"] and "--mesh=expert=8 fits" in found["mesh"]
    assert "denies access" in found["workdir"] and "missing.de" in found["corpus"]


def test_a_model_that_is_too_large_or_not_the_one_in_the_workdir(trained, capsys):
    found = problems(capsys, f"--workdir={trained}", "--set=model.hidden=1000000000")
    assert found.keys() == {"config", "memory"} and "a different model" in found["config"]


def test_a_model_that_is_not_its_parents(trained, tmp_path, capsys):
    flags = f"--init_from={trained}", f"--workdir={tmp_path}", "--set=model.hidden=48"
    assert "a different model" in problems(capsys, *flags)["config"]


@pytest.mark.slow
def test_a_run_that_routes_by_language_can_be_resumed(tmp_path):
    command, *flags = *train(tmp_path, 1), "--set=model.routing.by=source_lang"
    main([command, *flags])
    main(["doctor", *flags])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_native_kernels_pass_and_a_wrong_one_does_not(monkeypatch, dtype):
    with device_for("native"):
        own = program(
            f"model.dtype={dtype}", "train.optimizer.name=muon", devices=jax.devices()[:1]
        )
        assert kernels.check_kernels(own).count("native") == 6
        monkeypatch.setitem(grouped.FORMS, "native", lambda *x: 1.1 * grouped.reference(*x))
        finding = checked("", lambda: kernels.check_kernels(own))
    assert finding.status == "failed"
    assert "kernel for grouped is off by 10." in finding.text and "NATIVE=0" in finding.text


def test_an_all_to_all_that_is_wrong_or_slow(monkeypatch):
    def finding(mesh):
        return checked("", lambda: exchange.check_exchange(program(mesh=mesh)))

    assert "each of 4 devices" in finding("data=2,expert=4").text
    monkeypatch.setitem(
        chips.CHIPS, "cpu", chips.CHIPS["h100"]._replace(kind="cpu", link_bandwidth=1e20)
    )
    assert finding("data=4,model=2").status == "warning"
    monkeypatch.setattr(jax.lax, "all_to_all", lambda x, *_, **__: x)
    assert "arrived changed" in finding("expert=8").text


def test_a_corpus_that_takes_long_is_left(monkeypatch):
    done = threading.Event()
    monkeypatch.setattr(corpus, "_READING_SECONDS", 0.01)
    monkeypatch.setattr(corpus, "find_texts", lambda *_: done.wait())
    assert checked("", lambda: corpus.check_corpus(None)).status == "warning"
    assert "prepare` first" in checked("", lambda: corpus.check_input([None] * 4, None)).text
    done.set()


def test_too_little_disk_for_the_corpus_or_the_checkpoints(tmp_path):
    def finding(checkpoints, *overrides):
        config = gshard_moe.load_config("tiny", overrides)
        return checked("", lambda: storage.check_disk(config, tmp_path / "a/b", checkpoints))

    free = shutil.disk_usage(tmp_path).free
    assert (finding(free // 2).status, finding(2 * free).status) == ("ok", "warning")
    for language in "de", "en":
        (tmp_path / f"t.{language}").touch()
        os.truncate(tmp_path / f"t.{language}", free // 2)  # sparse, so it takes no room
    text = f"data.train={tmp_path}/t.{{lang}}"
    assert finding(0, text).status == "warning"
    assert finding(0, text, "data.prepared=elsewhere").status == "ok"


def test_input_that_is_slower_than_a_step(store, bucket, tmp_path, monkeypatch):
    gshard_moe.prepare(gshard_moe.load_config("tiny", ["data.directions=de-en"]), tmp_path)
    upload(tmp_path, as_path(bucket))
    overrides = [f"data.prepared={bucket}", "data={directions: de-en, batch_rows: 4}"]
    opened = gshard_moe.load_config("tiny", overrides), None, None, None
    monkeypatch.setattr(store, "latency", 0.02)
    assert checked("", lambda: corpus.check_input(opened, 10)).status == "ok"
    assert "hosts' region" in checked("", lambda: corpus.check_input(opened, 0.004)).text


def together(*flags_of_each):
    common = f"--coordinator={free_address()}", "--num_processes=2"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return [
        subprocess.Popen(
            argv("doctor", "--config=tiny", *common, f"--process_id={i}", *own), **pipes
        )
        for i, own in enumerate(flags_of_each)
    ]


@pytest.mark.slow
def test_two_processes(store, bucket, tmp_path):
    (shown, _), (silence, _) = finish(together(*[[f"--workdir={bucket}"]] * 2))
    assert [line.split()[:2] for line in shown.splitlines()] == [["ok", name] for name in CHECKS]
    assert "each of 2 devices" in shown and not silence and not store.files(bucket)

    own = [f"--workdir={tmp_path}/a"], [f"--workdir={tmp_path}/b", "--set=data.dev=missing.{lang}"]
    [(shown, _), _] = finish(together(*own), 1)
    assert "Not all processes see" in shown and "In process 1: data.dev has no text" in shown
    assert not list(tmp_path.iterdir())

    [(shown, _), _] = finish(together([], ["--num_experts=4"]), 1)
    assert "differ in their config" in shown


def test_a_process_that_never_comes_is_missed():
    address = free_address()
    waiting = f"from gshard_moe.cluster.processes import join; join('{address}', 2, 0, seconds=1)"
    done = subprocess.run([sys.executable, "-c", waiting], capture_output=True, text=True)
    assert done.returncode == 1 and "Not all processes joined within 1 s" in done.stderr
