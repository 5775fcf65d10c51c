import functools
import hashlib
import http.server
import threading

import pytest

from gshard_moe.errors import UserError


def test_only_line_feeds_end_lines(write, read):
    breaks = "\r\u2028\u2029\x85\f\v\x1c"
    write("t.de.gz", "\ufeff" + "\r\n".join(f"a{mark}b" for mark in breaks))
    write("t.en.gz", "".join(f"{i}\n" for i in range(len(breaks))))
    assert read("t.{lang}.gz") == {"de-en": [("a b", str(i)) for i in range(len(breaks))]}


def test_every_language_is_found_in_both_directions(write, read):
    for language in "de", "pt-BR":
        write(f"t.{language}-en.{language}", language)
        write(f"t.{language}-en.en", f"en for {language}")
    assert read("t.{pair}.{lang}", ["xx-en", "en:pt-BR"]) == {
        "de-en": [("de", "en for de")],
        "pt-BR:en": [("pt-BR", "en for pt-BR")],
        "en:pt-BR": [("en for pt-BR", "pt-BR")],
    }


def test_named_files_and_further_references(write, read):
    files = {"de": write("source", "a"), "en": write("target", "b")}
    assert read({"files": files, "references": write("other", "c")}) == {"de-en": [("a", "b", "c")]}


def test_changed_text_is_read_again(write, read):
    write("t.de", "a\nb\n"), write("t.en", "c\nd\n")
    read("t.{lang}")
    write("t.en", "c d\n")
    with pytest.raises(UserError, match=r"t\.de has 2 lines but .*t\.en has 1"):
        read("t.{lang}")


def test_invalid_bytes_name_their_line(write, read):
    write("t.de", b"a\nGr\xfc\xdfe\n"), write("t.en", "c\nd\n")
    with pytest.raises(UserError, match=r"t\.de, line 2"):
        read("t.{lang}")


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_downloads_are_verified_and_kept(write, read, server, tmp_path):
    write("t.de", "a"), write("t.en", "b")
    source, right = {"path": server + "/t.{lang}"}, hashlib.sha256(b"a").hexdigest()
    with pytest.raises(UserError, match=f"has SHA-256 {right}"):
        read(source, checksums={"t.de": "0" * 64})
    with pytest.raises(UserError, match=r"no file http.*t\.fr"):
        read(source, "fr-en")
    assert read(source, checksums={"t.de": right}) == {"de-en": [("a", "b")]}
    (tmp_path / "t.de").unlink()
    assert read(source, checksums={"t.de": right}) == {"de-en": [("a", "b")]}
