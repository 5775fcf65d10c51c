import gzip
import io
import tarfile

import pytest
from xopen import xopen

from gshard_moe.data.files import archives
from gshard_moe.data.files.lines import LONGEST_LINE
from gshard_moe.errors import UserError
from tests.data.samples import ENGLISH, GERMAN, PAIRS, table, tar, text

CORPUS = {"./training/c.de": text(GERMAN), "./training/c.en": text(ENGLISH), "README": "Read me."}


@pytest.mark.parametrize(
    ("suffix", "compression"),
    [("tar", None), ("tgz", "gz"), ("tar.bz2", "bz2"), ("tar.xz", "xz"), ("tar.zst", "zst")],
)
def test_members_are_read_and_never_unpacked(read, tmp_path, monkeypatch, suffix, compression):
    monkeypatch.setenv("GSHARD_MOE_CACHE", str(tmp_path / "cache"))
    with xopen(tmp_path / f"c.{suffix}", "wb", format=compression, threads=0) as file:
        file.write(tar(CORPUS))
    assert read(f"c.{suffix}/training/c.{{lang}}", "xx-en") == {"de-en": PAIRS}
    stored = [path.read_bytes() for path in tmp_path.glob("cache/**/*") if path.is_file()]
    assert stored and text(ENGLISH).encode() not in stored


def test_members_may_be_compressed_tables_or_shards(write, read):
    shards = {
        f"part-{i}.tsv.gz": gzip.compress(table([("de", "en"), *PAIRS[i : i + 3]]).encode())
        for i in (0, 3)
    }
    write("c.tar.gz", tar(shards))
    assert read("c.tar.gz/part-*.tsv.gz") == {"de-en": PAIRS}
    write("one.tar.xz", tar({"c.tsv": table([("de", "en"), *PAIRS])}))
    assert read("one.tar.xz") == {"de-en": PAIRS}


def test_a_link_stays_inside_its_archive(write, read, tmp_path):
    with tarfile.open(fileobj=(buffer := io.BytesIO(tar(CORPUS))), mode="a") as archive:
        targets = {"de": "../training/c.de", "en": "../training/c.en", "fr": write("fr", "oui")}
        for language, target in targets.items():
            link = tarfile.TarInfo(f"dev/c.{language}")
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
    write("c.tar", buffer.getvalue())
    assert read("c.tar/dev/c.{lang}", "xx-en") == {"de-en": PAIRS}


def test_an_archive_is_downloaded(write, read, server):
    write("c.tar.gz", tar(CORPUS))
    assert read({"path": server + "/c.tar.gz/training/c.{lang}"}, "xx-en") == {"de-en": PAIRS}


def test_a_missing_member_and_a_cut_archive_are_named(write, read):
    write("c.tar.gz", tar(CORPUS))
    with pytest.raises(UserError, match=r"c\.tar\.gz.*c\.de"):
        read("c.tar.gz/c.{lang}")
    write("cut.tgz", gzip.compress(tar(CORPUS))[:-20])
    with pytest.raises(UserError, match=r"Cannot read .*cut\.tgz"):
        read("cut.tgz/training/c.{lang}")


def test_the_limits_hold_for_members(write, read, monkeypatch):
    write("long.tar", tar({"c.de": "a" * (LONGEST_LINE + 1), "c.en": "b"}))
    with pytest.raises(UserError, match=r"long\.tar/c\.de, line 1 has over"):
        read("long.tar/c.{lang}")
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 0)
    many = b"a\n" * 3_000_000
    write("outer.tar.xz", tar({"c.de": many, "c.en": many}))
    write("inner.tar", tar({"c.de": gzip.compress(many), "c.en": gzip.compress(many)}))
    for name in "outer.tar.xz", "inner.tar":
        with pytest.raises(UserError, match="expands more than 200 times"):
            read(name + "/c.{lang}")
