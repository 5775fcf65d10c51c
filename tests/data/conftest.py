import functools
import http.server
import threading
from pathlib import Path

import pytest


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
