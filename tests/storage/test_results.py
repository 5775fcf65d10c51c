import contextlib
import os

import pytest

from gshard_moe.errors import UserError
from gshard_moe.storage.results import Results

LINES = list("abcdefg")


@pytest.fixture
def work(tmp_path):
    """Writes each line in capitals and doubled, and returns the lines that it had to do."""

    def run(lines=LINES, seed=0, size=2, stop_after=None):
        done = []
        with contextlib.ExitStack() as stack:
            results = Results([f"{tmp_path}/out", f"{tmp_path}/twice"], stack)
            windows = (lines[i : i + size] for i in range(0, len(lines), size))
            for window in results.remaining(windows, {"--seed": seed}):
                if len(done) == stop_after:
                    return done
                texts = "".join(window).upper(), "".join(2 * line for line in window)
                results.add(window, texts)
                done += window
            results.finish()
        assert (tmp_path / "out").read_text() == "".join(lines).upper()
        assert (tmp_path / "twice").read_text() == "".join(2 * line for line in lines)
        assert sorted(os.listdir(tmp_path)) == ["out", "twice"]
        return done

    return run


def test_work_resumes_again_and_again_with_any_windows(work, tmp_path):
    (tmp_path / "out").write_text("earlier")
    assert work(stop_after=2) == ["a", "b"]
    assert work(size=3, stop_after=1) == ["c"]
    assert (tmp_path / "out").read_text() == "earlier"
    for draft in tmp_path.glob(".*.unfinished"):  # as after a kill in the middle of a window
        draft.write_text(draft.read_text() + "torn")
    assert work(size=5) == LINES[3:]
    assert work() == LINES


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"lines": list("abcXefg")}, {"lines": ["a"]}, {"lines": []}]
)
def test_other_work_is_neither_resumed_nor_lost(work, change, tmp_path):
    work(stop_after=4)
    with pytest.raises(UserError, match="--seed" if "seed" in change else "began with 4 lines"):
        work(**change)
    assert work(stop_after=2) == ["e", "f"]
    max(tmp_path.glob(".*.bookmark")).unlink()
    assert work(**change) == change.get("lines", LINES)


@pytest.mark.parametrize("pattern", [".*.unfinished", ".*.bookmark"])
@pytest.mark.parametrize("damage", [lambda p: p.write_text("X" * 99), os.unlink])
def test_damaged_work_is_not_resumed(work, tmp_path, pattern, damage):
    work(stop_after=4)
    damage(max(tmp_path.glob(pattern)))
    assert work() == LINES


def test_two_processes_do_not_write_one_file(work, tmp_path):
    with contextlib.ExitStack() as stack:
        first = Results([f"{tmp_path}/out"], stack)
        first.add(["a"], ["first"])
        with pytest.raises(UserError, match="Another process is writing"):
            work()
        first.finish()
    assert (tmp_path / "out").read_text() == "first"


def test_a_private_file_behind_a_link_stays_so(tmp_path):
    (target := tmp_path / ("long" * 60)).touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    with contextlib.ExitStack() as stack:
        results = Results([str(link)], stack)
        results.add(["a"], ["new"])
        results.finish()
    assert link.is_symlink() and target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o600
