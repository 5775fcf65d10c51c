import time

import pytest
from etils import epath

from gshard_moe.errors import RunError, UserError
from gshard_moe.storage import lock


@pytest.fixture(autouse=True)
def _short_lease(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.5)


def test_a_second_trainer_is_refused_until_the_first_ends(tmp_path, storage):
    folder = epath.Path(tmp_path)
    with lock.locked(folder) as check:
        with pytest.raises(UserError, match="Another process"), lock.locked(folder):
            pass
        check()
    with lock.locked(folder):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("storage", ["bucket"], indirect=True)
def test_a_dead_lease_is_waited_out_and_a_lost_one_is_noticed(tmp_path, storage, caplog):
    lease = tmp_path / ".trainer.lock"
    lease.write_text("a dead trainer")
    with lock.locked(epath.Path(tmp_path)) as check, pytest.raises(RunError, match="took over"):
        for _ in range(600):
            lease.write_text("a new trainer")
            time.sleep(0.1)
            check()
    assert "lease to run out" in caplog.text and lease.read_text() == "a new trainer"
