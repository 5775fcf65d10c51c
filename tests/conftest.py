"""Tests share one cache and one trained run among all workers. Most see one device."""

import bz2
import contextlib
import fcntl
import gc
import gzip
import io
import logging
import lzma
import os
import shutil
import signal
import threading
import uuid
import zipfile
from pathlib import Path

import hypothesis
import jax
import pytest

from gshard_moe.config import DataConfig
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.runs.model import TrainedModel
from gshard_moe.storage import paths
from gshard_moe.storage.cache import cache_root
from gshard_moe.training.step import TrainStep
from tests import stored
from tests.bucket import Store
from tests.commands import command
from tests.compiling import QUICK, as_for_users, sharing_steps

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles what it imports
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
os.environ.update(QUICK)  # for XLA, and for the processes that tests start
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
TrainStep.compile = sharing_steps(TrainStep.compile)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)

# A suite that runs in the background inherits SIG_IGN, and would hand it to its processes.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tracing makes millions of objects that stay in JAX's caches, and each collection visits them all.
gc.set_threshold(100_000, 20, 100)

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("quick")

# A worker takes whole files, so a slow one that starts late would leave the other worker idle.
SLOWEST_FIRST = (
    "tests/cli/test_eval.py",  # makes `trained`; its other users come later, and need not wait
    "tests/layers/",
    "tests/cluster/",
    "tests/released/",
    "tests/training/test_layouts.py",
    "tests/convert/test_imported_runs.py",
    "tests/convert/test_families.py",
    "tests/convert/test_real_models.py",
    "tests/experiments/",
    "tests/doctor/",
    "tests/planning/",
    "tests/training/",
    "tests/serving/",
    "tests/cli/",
    "tests/convert/",
    "tests/models/",
    "tests/report/",
    "tests/decoding/",
    "tests/test_",
    "tests/kernels/",
)


def pytest_collection_modifyitems(items):
    def rank(item):
        ranks = (i for i, start in enumerate(SLOWEST_FIRST) if item.nodeid.startswith(start))
        return next(ranks, len(SLOWEST_FIRST))

    items.sort(key=rank)


_ALL_DEVICES = jax.devices


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """One device needs no partitioning and has the native kernels. A test may ask for all."""
    count = 8 if item.get_closest_marker("eight_devices") else 1
    jax.devices = lambda *backend: _ALL_DEVICES(*backend)[:count]
    jax.device_count = lambda: count


@pytest.fixture(scope="session", autouse=True)
def common(tmp_path_factory):
    """A folder that all workers see."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    (built := cache_root() / "kernels").mkdir(parents=True, exist_ok=True)
    (base / "cache").mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):  # collecting the tests has built the kernels there
        (base / "cache" / "kernels").symlink_to(built)
    os.environ["GSHARD_MOE_CACHE"] = str(base / "cache")
    # No command needs PyTorch.
    (base / "no_torch").mkdir(exist_ok=True)
    (base / "no_torch" / "torch.py").write_text("raise ImportError('PyTorch is not to be used')")
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(base / "no_torch"), str(Path(__file__).parents[1])]
    )
    os.environ["TFDS_DATA_DIR"] = str(base / "tfds")
    jax.config.update("jax_compilation_cache_dir", str(base / "cache" / "compiled"))
    return base


@pytest.fixture(autouse=True)
def _logs_reach_caplog():
    logger = logging.getLogger("gshard_moe")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.INFO)


@pytest.fixture(scope="session")
def trained(common):
    """The `tiny` preset, trained by the real command as for a user. Not to be changed."""
    folder = common / "trained"
    with open(common / "trained.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (common / "trained.log").exists():
            done = command("train", "--config=tiny", f"--workdir={folder}", env=as_for_users())
            (common / "trained.log").write_text(done.stderr)
    return folder


@pytest.fixture
def blank(trained, tmp_path):
    """A run with the same vocabulary, to which all tokens are equally likely."""
    model = TrainedModel.load(trained)
    model.weights = jax.tree.map(lambda w: w * 0, model.weights)
    stored.store(model, tmp_path / "blank")
    return tmp_path / "blank"


@pytest.fixture
def run_copy(trained, tmp_path):
    left = shutil.ignore_patterns("eval")  # by an `eval` that was refused
    return Path(shutil.copytree(trained, tmp_path / "moved run", ignore=left))


@pytest.fixture(scope="session")
def corpora():
    if "GSHARD_MOE_TEST_DATA" not in os.environ:
        pytest.skip("GSHARD_MOE_TEST_DATA does not name a folder of real corpora")
    return Path(os.environ["GSHARD_MOE_TEST_DATA"])


@pytest.fixture(scope="session")
def store():
    """Serves `gs://` on loopback, to this process and to those that it starts from now on."""
    with Store() as server:
        os.environ.update(server.environment)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bucket(store):
    """A new folder in a bucket."""
    return f"gs://runs/{uuid.uuid4().hex}"


@pytest.fixture
def refusal(capsys):
    """Runs a command in this process, expects exit 2, and returns the message."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            stored.call(*arguments)
        output = capsys.readouterr()
        assert (stopped.value.code, output.out) == (2, ""), output.err
        return output.err

    return run


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        content = content.encode() if isinstance(content, str) else content
        stem, _, suffix = name.rpartition(".")
        if suffix == "zip":
            with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr(stem, content)
                archive.writestr(f"__MACOSX/._{stem}", "")
            content = buffer.getvalue()
        elif module := {"gz": gzip, "bz2": bz2, "xz": lzma}.get(suffix):
            content = module.compress(content)
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return write


@pytest.fixture
def read(tmp_path):
    """The pairs of each direction in a source. A string is taken as a name in `tmp_path`."""

    def read(source, directions="de-en", **data):
        source = str(tmp_path / source) if isinstance(source, str) else source
        corpus = training_corpus(DataConfig(train=source, directions=directions, **data))
        return {str(bitext.direction): list(bitext.lines()) for bitext in corpus}

    return read


@pytest.fixture(params=["disk", "bucket"])
def storage(request, tmp_path, monkeypatch):
    """Treats `tmp_path` as a disk, or as a bucket."""
    if request.param == "bucket":
        monkeypatch.setattr(
            paths, "is_remote", lambda path: os.fspath(path).startswith(str(tmp_path))
        )
    return request.param
