"""Real Dask schedulers and workers on loopback, each with a cache of its own."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import gshard_moe
from gshard_moe import RunError, UserError, check, prepare
from gshard_moe.data import workers
from gshard_moe.data.files import archives
from gshard_moe.storage.objects import Store
from tests.commands import argv, command, free_address
from tests.preparation.corpus import config, files, write_pairs

LOOPBACK = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
READER = """
import gshard_moe

@gshard_moe.register_reader("equations")
def read_equations(file):
    return (dict(zip(("de", "en"), line.split(" = "))) for line in file.lines())
"""


class Cluster:
    def __init__(self, folder):
        address, self._folder, self._started = free_address(), folder, []
        self.address = f"tcp://{address}"
        self._start("scheduler", f"--port={address.partition(':')[2]}")

    def add_worker(self):
        return self._start("worker", self.address, "--nthreads=1", "--no-nanny")

    def _start(self, *arguments):
        env = os.environ | {"GSHARD_MOE_CACHE": str(self._folder / f"cache{len(self._started)}")}
        env["DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT"] = "15s"  # to a worker that was killed
        program = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
        self._started.append(subprocess.Popen(program, env=env, cwd=self._folder))
        return self._started[-1]

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    own = Cluster(tmp_path_factory.mktemp("cluster"))
    own.add_worker(), own.add_worker()
    yield own
    own.close()


def test_workers_give_what_one_machine_gives(cluster, tokenized, tmp_path, monkeypatch):
    monkeypatch.setenv("GSHARD_MOE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(archives, "PIECE_BYTES", 8192)
    for language in "de", "en":
        with open(f"text/train.de-en.c.{language}", "a") as file:
            file.write(Path(f"text/train.de-en.a.{language}").read_text())
    summary = prepare(config(), "out", scheduler=cluster.address)
    assert check(config(), scheduler=cluster.address) == summary
    cleaned = gshard_moe.clean(config(), "cleaned", scheduler=cluster.address)
    assert summary["sources"][0]["duplicates"] == cleaned["reasons"]["duplicates"] == 300
    assert not tokenized

    Path("out").rename("together")
    prepare(config(), "out"), gshard_moe.clean(config(), "cleaned_alone")
    assert files(Path("together")) == files(Path("out"))
    assert files(Path("cleaned")) == files(Path("cleaned_alone"))


def test_a_reader_that_plugs_in_is_sent_along_and_its_errors_come_back(cluster):
    Path("reader.py").write_text(READER)
    Path("t.equations").write_text("ein Hund = a dog\nzwei Hunde = two dogs\n")
    gshard_moe.load_plugin("reader.py")
    own = config("data.train=t.equations")
    assert check(own, scheduler=cluster.address)["sources"][0]["train"] == 2
    Path("t.equations").write_bytes(b"ein Hund = a dog\n\xff = two\n")
    with pytest.raises(UserError, match=r"t\.equations, line 2"):
        check(own, scheduler=cluster.address)


def test_a_worker_that_does_not_see_the_folder_writes_nothing(cluster):
    joined = workers.workspace(Store("relative/to/each/process"), cluster.address)
    with joined as space, pytest.raises(UserError, match="does not see"):
        list(space.map(abs, [1], True))


def test_a_scheduler_that_is_not_there(monkeypatch):
    monkeypatch.setattr(workers, "_CONNECTING_SECONDS", 0.1)
    with pytest.raises(RunError, match="No Dask scheduler answers"):
        check(config(), scheduler=f"tcp://{free_address()}")
    with pytest.raises(UserError, match="such as tcp://head:8786"):
        check(config(), scheduler="127.0.0.1")


@pytest.mark.slow
def test_a_killed_worker_and_a_killed_driver_lose_only_what_they_hold(tmp_path):
    def await_shards(count):
        while len(list(Path("out").glob("notes/*.hashes"))) < count:
            assert driver.poll() is None
            time.sleep(0.005)

    for i in range(40):
        write_pairs(Path(f"text/train.de-en.{i}"), "de", 3000)
    own = Cluster(tmp_path)
    try:
        flags = "prepare", "--config=my.yaml", "--output=out", f"--scheduler={own.address}"
        doomed, _ = own.add_worker(), own.add_worker()
        driver = subprocess.Popen(argv(*flags))
        await_shards(5)
        doomed.kill()
        await_shards(25)
        driver.kill(), driver.wait()
        before = {path: path.stat().st_mtime_ns for path in Path("out").glob("rows/*")}
        assert len(before) < 46 and not Path("out/manifest.json").exists()
        command(*flags)
    finally:
        own.close()
    assert sum(path.stat().st_mtime_ns != time for path, time in before.items()) <= 1
    Path("out").rename("together")
    prepare(config(), "out")
    assert files(Path("together")) == files(Path("out"))


SLEEPER = """
import pathlib, time
from gshard_moe.data import workers

def task(name):
    pathlib.Path(name).touch()
    time.sleep(600)

workers._cores = lambda: 2
list(workers.Workspace.in_cache().map(task, ["started"], True))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_local_workers_end_with_their_driver_in_the_middle_of_a_task(number):
    driver = subprocess.Popen([sys.executable, "-c", SLEEPER], stderr=subprocess.PIPE)
    while not Path("started").exists():
        assert driver.poll() is None
        time.sleep(0.05)
    driver.send_signal(number)
    driver.communicate(timeout=60)  # the workers hold the pipe too
    assert driver.returncode == -number
