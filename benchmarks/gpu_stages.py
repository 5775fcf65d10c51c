"""The processes that gpu_check.py starts: the parity tests, a real run, and timed workers."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

Record = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
TRAINING = (
    "model={dtype: auto, width: 128, hidden: 128}",  # wide enough for the GPU's grouped kernel
    "train.optimizer.learning_rate=0.003",  # the preset's is too high for this width
    "data.dev=[]",  # so that only `translate` compiles a search
)
TRANSLATIONS = {"vor 12 Tagen": "12 days ago", "dans 35 minutes": "in 35 minutes"}


class StageError(Exception):
    pass


def is_peer(name: str) -> bool:
    """Whether a contender needs a library other than JAX."""
    return not name.startswith(("ours", "xla", "dense"))


class Process:
    """A Python process with a log file. Deadlines are on the clock of `time.monotonic`."""

    def __init__(self, log: Path, *arguments: str) -> None:
        self._log = log
        paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        defaults = {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # many processes share the GPU
            "TORCHINDUCTOR_COMPILE_THREADS": str(max(1, (os.cpu_count() or 1) // 3)),
        }
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                cwd=ROOT,
                env=defaults | os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            )

    def running(self) -> bool:
        return self._process.poll() is None

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def finish(self, deadline: float, text: str = "") -> None:
        """Gives it `text` as its whole input. It has ended when this returns or raises."""
        try:
            self._process.communicate(text.encode(), max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self.stop()
            raise StageError(f"Out of time.\n{self.output()[-6000:]}") from None
        if status := self._process.returncode:
            raise StageError(f"Exit status {status}.\n{self.output()[-6000:]}")

    def stop(self) -> None:
        self._process.send_signal(signal.SIGINT)  # lets it end its own children
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class Worker(Process):
    """A gpu_worker.py, which starts compiling at once."""

    def __init__(self, folder: Path, stage: str, name: str, settings: list[str]) -> None:
        self.stage, self.name = stage, name
        self._results = folder / f"{stage}-{name}.jsonl"
        script = str(Path(__file__).resolve().with_name("gpu_worker.py"))
        log = self._results.with_suffix(".log")
        super().__init__(log, script, str(self._results), stage, name, *settings)

    def wait_until_ready(self, deadline: float) -> Record:
        while not self._results.exists():
            if not self.running() or time.monotonic() > deadline:
                self.finish(deadline)
                raise StageError(f"It ended early.\n{self.output()[-6000:]}")
            time.sleep(0.2)
        return {}

    def measure(self, deadline: float) -> Record:
        self.finish(deadline, "go\n")
        return {}

    def results(self) -> dict[str, Record]:
        """By case, as far as it came."""
        return dict(map(json.loads, self._results.read_text().splitlines()))


def kernels(folder: Path, deadline: float) -> Record:
    # The tests' conftest.py would put them on a CPU.
    flags = ["-q", "--tb=short", "--noconftest", "--import-mode=importlib"]
    if importlib.util.find_spec("xdist"):
        flags.append(f"--numprocesses={min(6, (os.cpu_count() or 1) // 2)}")
    tests = Process(folder / "kernels.log", "-m", "pytest", *flags, "tests/kernels")
    tests.finish(deadline)
    return {"summary": tests.output().splitlines()[-1]}


def training(folder: Path, deadline: float) -> Record:
    run, translated = folder / "run", folder / "translated.txt"
    flags = ["--config=tiny", f"--workdir={run}", *(f"--set={text}" for text in TRAINING)]
    train = Process(folder / "train.log", "-m", "gshard_moe", "train", *flags)
    train.finish(deadline)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    first, last = lines[0]["loss"], lines[-1]["loss"]
    if not last < first / 3:
        raise StageError(f"The loss only went from {first} to {last}.\n{train.output()[-6000:]}")

    flags = [f"--workdir={run}", f"--output={translated}"]
    translate = Process(folder / "translate.log", "-m", "gshard_moe", "translate", *flags)
    translate.finish(deadline, "".join(f"{source}\n" for source in TRANSLATIONS))
    found = dict(zip(TRANSLATIONS, translated.read_text().splitlines(), strict=True))
    if found != TRANSLATIONS:
        raise StageError(f"At a loss of {last}, it gave {found} and not {TRANSLATIONS}.")
    return {
        "first_loss": first,
        "last_loss": last,
        "step_seconds": lines[-1]["step_seconds"],
        "translations": found,
        "log": [line for line in train.output().splitlines() if not line.startswith("step ")],
    }
