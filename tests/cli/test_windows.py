import codecs
import gzip
import os
import subprocess
import sys

import pytest

from gshard_moe.data.files.lines import decode_lines
from gshard_moe.data.files.windows import TextInput
from gshard_moe.errors import UserError

LINES = [f"Tür {i:05}" for i in range(20_000)]  # several times what a pipe holds
TEXT = "\n".join(LINES)
WINDOW = 4000 * (9 + 16)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode()),
    ],
    ids=["plain", "windows", "old mac", "utf-16", "gzip"],
)
def test_a_file_and_a_fast_pipe_fill_their_windows(content, tmp_path, monkeypatch):
    monkeypatch.setattr("gshard_moe.data.files.windows._PAUSE_SECONDS", 60)  # for a busy machine
    monkeypatch.setattr("gshard_moe.data.files.windows._PATIENCE_SECONDS", 60)
    (path := tmp_path / "in").write_bytes(content)
    expected = [LINES[i : i + 4000] for i in range(0, len(LINES), 4000)]
    file = TextInput(str(path), "--input")
    assert file.check() == len(LINES) and list(file.windows(WINDOW)) == expected
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as writer:
        pipe = TextInput(f"/dev/fd/{writer.stdout.fileno()}", "--input")
        assert pipe.check() is None and list(pipe.windows(WINDOW)) == expected


@pytest.mark.parametrize("is_terminal", [False, True])
def test_whole_lines_are_handed_on_when_the_writer_pauses(is_terminal, monkeypatch):
    reading, writing = reversed(os.openpty()) if is_terminal else os.pipe()
    with open(reading) as stdin, open(writing, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        windows = TextInput(None, "--input").windows(WINDOW)
        writer.write(b"a\nhal")
        assert next(windows) == ["a"]
        writer.write(b"f\n")
        assert next(windows) == ["half"]


def test_redirected_input_is_counted_from_where_it_stands(tmp_path, monkeypatch):
    (tmp_path / "in").write_text("header\na\nb\n")
    with open(tmp_path / "in") as stdin:
        stdin.buffer.seek(7)
        monkeypatch.setattr(sys, "stdin", stdin)
        source = TextInput(None, "--input")
        assert source.check() == 2 and list(source.windows(WINDOW)) == [["a", "b"]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_may_arrive_in_pieces(encoding):
    chunks = (bytes([byte]) for byte in codecs.encode("Tür\r\nzu\r\n", encoding))
    assert list(decode_lines(chunks, "stdin")) == ["Tür", "zu"]


def test_a_late_fault_in_a_file_is_found_at_the_start(tmp_path):
    (tmp_path / "in").write_bytes(TEXT.encode() + b"\n\xff")
    with pytest.raises(UserError, match="line 20001"):
        TextInput(str(tmp_path / "in"), "--input").check()
