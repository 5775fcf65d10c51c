import functools
import hashlib
import http.server
import ssl
import threading
import zipfile

import pytest
import trustme
from xopen import xopen

from gshard_moe.data.files import download
from gshard_moe.errors import RunError, UserError


def test_only_line_feeds_end_lines(write, read):
    breaks = "\r\u2028\u2029\x85\f\v\x1c"
    write("t.de.gz", "\ufeff" + "\r\n".join(f"a{mark}b." for mark in breaks))
    write("t.en.gz", "".join(f"c {i}.\n" for i in range(len(breaks))))
    assert read("t.{lang}.gz") == {"de-en": [("a b.", f"c {i}.") for i in range(len(breaks))]}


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


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_an_encoding_is_never_guessed_and_a_mark_overrules_the_option(write, read, encoding):
    write("t.de", "Grüße\nja\n".encode(encoding)), write("t.en", "é\nb\n".encode("utf-8-sig"))
    table = write("t.csv.gz", "de,en\nGrüße,é\nja,b\n".encode(encoding))
    for path in table.replace("csv.gz", "{lang}"), table:
        with pytest.raises(UserError, match=r"line \d.*encoding: cp1252"):
            read({"path": path})
        assert read({"path": path, "encoding": encoding}) == {
            "de-en": [("Grüße", "é"), ("ja", "b")]
        }


def test_a_stray_nul_is_named_and_does_not_make_a_file_utf_16(write, read):
    write("t.de", b"ein Hund\x00 bellt"), write("t.en", "a\nb")
    with pytest.raises(UserError, match=r"t\.de, line 1: a NUL"):
        read("t.{lang}")


def test_the_content_and_not_the_name_tells_the_compression(write, read, tmp_path):
    (tmp_path / "t.de.gz").write_text("plain")
    with xopen(tmp_path / "t.en.gz", "w", format="zst", threads=0) as file:
        file.write("packed")
    assert read("t.{lang}.gz") == {"de-en": [("plain", "packed")]}


def test_files_in_an_archive(read, tmp_path):
    with zipfile.ZipFile(tmp_path / "moses.zip", "w") as archive:
        for suffix in "de", "en", "xml":
            archive.writestr(f"News.de-en.{suffix}", suffix)
    assert read("moses.zip/News.{pair}.{lang}", "xx-en") == {"de-en": [("de", "en")]}
    with pytest.raises(UserError, match=r"Name one, as in .*moses.zip/News.de-en.de"):
        read("moses.zip")


def test_downloads_are_verified_and_kept(write, read, server, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "RETRIES", 0)  # each of which waits
    write("t.de", "a"), write("t.en", "b")
    source, right = {"path": server + "/t.{lang}"}, hashlib.sha256(b"a").hexdigest()
    with pytest.raises(UserError, match=f"but got {right}.*data.checksums"):
        read(source, checksums={"t.de": "0" * 64})
    with pytest.raises(UserError, match=r"no file http.*t\.fr"):
        read(source, "fr-en")
    assert read(source, checksums={"t.de": right}) == {"de-en": [("a", "b")]}
    (tmp_path / "t.de").unlink()
    assert read(source, checksums={"t.de": right}) == {"de-en": [("a", "b")]}


def test_a_company_s_own_authority_is_trusted(write, read, tmp_path, monkeypatch):
    write("t.de", "eins"), write("t.en", "one")
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setattr(download, "RETRIES", 0)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = {"path": f"https://127.0.0.1:{server.server_port}/t.{{lang}}"}
        with pytest.raises(UserError, match="CERTIFICATE_VERIFY_FAILED"):
            read(source)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", write("ca.pem", authority.cert_pem.bytes()))
        assert read(source) == {"de-en": [("eins", "one")]}
        server.shutdown()


def test_a_broken_download_is_tried_again_and_leaves_no_half(write, read, server, monkeypatch):
    write("ü t.de", "ganz"), write("ü t.en", "whole"), write("ü t.de.cut", "")
    source = {"path": server + "/ü t.{lang}"}
    monkeypatch.setattr(download, "RETRIES", 0)
    with pytest.raises(RunError, match="Could not download"):
        read(source)
    write("ü t.de.cut", "")
    monkeypatch.setattr(download, "RETRIES", 1)
    assert read(source) == {"de-en": [("ganz", "whole")]}
