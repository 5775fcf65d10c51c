import os
import signal
import subprocess
import sys

import pytest

from gshard_moe import UserError
from gshard_moe.storage.paths import as_path, is_remote
from gshard_moe.storage.writes import new_folder

KILLED = """
import os, signal, sys
from gshard_moe.storage.writes import new_folder
with new_folder(sys.argv[1]) as draft:
    (draft / "half").touch()
    os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.fixture(params=["new", "empty"])
def folder(request, tmp_path):
    if request.param == "empty":
        (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_a_second_writer_is_refused_and_harms_nothing(folder):
    with new_folder(folder) as draft:
        (draft / "first").touch()
        with pytest.raises(UserError, match="Another process"), new_folder(folder):
            pass
    assert os.listdir(folder) == ["first"] and os.listdir(folder.parent) == ["out"]


def test_it_can_be_repeated_after_a_kill(folder):
    assert subprocess.run([sys.executable, "-c", KILLED, folder]).returncode == -signal.SIGTERM
    with new_folder(folder) as draft:
        (draft / "whole").touch()
    assert os.listdir(folder) == ["whole"] and os.listdir(folder.parent) == ["out"]


@pytest.mark.parametrize("root", ["gs", "s3", "az", "hf"])
def test_a_local_folder_with_the_name_of_a_scheme_stays_local(root):
    path = as_path(f"/{root}/home/run") / "checkpoints"
    for same in path, as_path(path), type(path)(os.fspath(path)):
        assert not is_remote(same) and os.path.realpath(same) == f"/{root}/home/run/checkpoints"


def test_files_that_came_meanwhile_are_left_alone(folder):
    with pytest.raises(UserError, match="exists already"), new_folder(folder) as draft:
        (draft / "ours").touch()
        folder.mkdir(exist_ok=True)
        (folder / "theirs").touch()
    assert os.listdir(folder) == ["theirs"]
