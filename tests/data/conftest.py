import bz2
import functools
import gzip
import http.server
import io
import lzma
import threading
import zipfile
from pathlib import Path

import pytest

from gshard_moe.config import DataConfig
from gshard_moe.data.corpus.discovery import training_corpus


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        content = content.encode() if isinstance(content, str) else content
        stem, _, suffix = name.rpartition(".")
        if suffix == "zip":
            with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr(stem, content)
                archive.writestr(f"__MACOSX/._{stem}", "")
            content = buffer.getvalue()
        elif module := {"gz": gzip, "bz2": bz2, "xz": lzma}.get(suffix):
            content = module.compress(content)
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return write


@pytest.fixture
def read(tmp_path):
    """The pairs of each direction in a source. A string is taken as a name in `tmp_path`."""

    def read(source, directions="de-en", **data):
        source = str(tmp_path / source) if isinstance(source, str) else source
        corpus = training_corpus(DataConfig(train=source, directions=directions, **data))
        return {str(bitext.direction): list(bitext.lines()) for bitext in corpus}

    return read


class Handler(http.server.SimpleHTTPRequestHandler):
    """A file FILE.cut makes one answer for FILE break off."""

    def copyfile(self, source, target):
        cut = Path(self.translate_path(self.path) + ".cut")
        target.write(source.read(1 if cut.exists() else -1))
        cut.unlink(missing_ok=True)


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
