"""Runs on a file system that has no locks, such as Lustre when it is mounted without `flock`."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.cluster.running import train
from tests.commands import command, metrics

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

NO_LOCKS = """
#include <cerrno>
#include <dlfcn.h>
#include <fcntl.h>
extern "C" {
int flock(int, int) { errno = ENOSYS; return -1; }
int without_locks(int file, int command, void* argument) {
  if (command == F_SETLK || command == F_SETLKW) return flock(file, 0);
  if (command == F_OFD_SETLK || command == F_OFD_SETLKW) return flock(file, 0);
  return ((int (*)(int, int, void*))dlsym(RTLD_NEXT, "fcntl"))(file, command, argument);
}
}
asm(".globl fcntl, fcntl64; .set fcntl, without_locks; .set fcntl64, without_locks");
"""
PLAIN_TENSORSTORE = """
import sys, tensorstore
tensorstore.KvStore.open(f"file://{sys.argv[1]}/").result().write("a", "b").result()
"""
IN_PIECES = """
import sys
import numpy as np
from etils import epath
from gshard_moe.runs.checkpoints import Checkpoints, write_in_pieces

folder = epath.Path(sys.argv[1])
pieces = [("w", (i,), np.full(2, i + 1, np.float32)) for i in range(2)]
write_in_pieces(folder, "digest", {"w": (2, 2)}, pieces)
print(Checkpoints(folder).read_weight(0, "digest", "w").tolist())
"""


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    library = tmp_path_factory.mktemp("preload") / "no_locks.so"
    build = "c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library, "-ldl"
    subprocess.run(build, input=NO_LOCKS, text=True, check=True)
    return os.environ | {"LD_PRELOAD": str(library)}


def python(program, folder, env):
    arguments = sys.executable, "-c", program, folder
    return subprocess.run(arguments, env=env, capture_output=True, text=True, timeout=120)


def test_the_library_stops_tensorstore_as_such_a_file_system_does(tmp_path, env):
    assert "Failed to lock file" in python(PLAIN_TENSORSTORE, tmp_path, env).stderr


def test_a_checkpoint_is_written_in_pieces(tmp_path, env):
    done = python(IN_PIECES, tmp_path, env)
    assert done.stdout == "[[1.0, 1.0], [2.0, 2.0]]\n", done.stderr


@pytest.mark.slow
def test_training_saves_and_leaves_no_lock(tmp_path, env):
    command(*train(tmp_path, 6), env=env)
    assert metrics(tmp_path)[-1]["step"] == 6
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"5", "6"}
    assert not list(tmp_path.rglob("*lock"))
