import os
import shutil

import pytest

import gshard_moe
from gshard_moe.storage.cache import cached
from tests.commands import command

CONTENT = bytes(range(1, 256)) * 1000


def in_place(path, start, content, keep_date):
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(start)
        file.write(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns + (not keep_date)))


DAMAGE = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed by a crash": lambda path: in_place(path, 0, bytes(path.stat().st_size), True),
    "one byte": lambda path: in_place(path, path.stat().st_size // 3, b"\xfe", False),
    "gone": lambda path: path.unlink(),
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GSHARD_MOE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(builds):
    return cached("kind", "key", lambda new: builds.append((new / "a").write_bytes(CONTENT)))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again(cache, damage, caplog):
    DAMAGE[damage](entry(builds := []) / "a")
    assert (entry(builds) / "a").read_bytes() == CONTENT and len(builds) == 2
    assert "is damaged, and is made again" in caplog.text


def test_a_copied_cache_is_not_made_again(cache, tmp_path):
    entry(builds := [])
    shutil.copytree(cache.rename(tmp_path / "old"), cache, copy_function=shutil.copyfile)
    assert entry(builds) == entry(builds) and len(builds) == 1


@pytest.mark.parametrize("damage", ["cut", "zeroed by a crash"])
def test_every_kind_of_entry_heals(cache, damage, tmp_path):
    (tmp_path / "t.tsv").write_text(
        "de\ten\n" + "".join(f"{n} Tage\t{n} days\n" for n in range(99))
    )
    sources = [f"data.{split}={tmp_path}/t.tsv" for split in ("train", "dev")]
    config = gshard_moe.load_config("tiny", [*sources, "data.directions=de-en"])
    expected = gshard_moe.check(config)
    for path in cache.rglob("[!.]*"):
        if path.is_file():
            DAMAGE[damage](path)
    assert gshard_moe.check(config) == expected


@pytest.mark.slow
def test_a_damaged_compiled_program_changes_no_result(trained, tmp_path):
    def translate():
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        return command("translate", f"--workdir={trained}", input="3 Meter\n", env=env).stdout

    expected, programs = translate(), list(tmp_path.iterdir())
    for path in programs:
        os.truncate(path, 7)
    assert programs and translate() == expected
