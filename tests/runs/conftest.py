import os

import pytest

from gshard_moe.storage import paths


@pytest.fixture(params=["disk", "bucket"])
def storage(request, tmp_path, monkeypatch):
    """Treats `tmp_path` as a disk, or as a bucket."""
    if request.param == "bucket":
        monkeypatch.setattr(
            paths, "is_remote", lambda path: os.fspath(path).startswith(str(tmp_path))
        )
    return request.param
