"""A stand-in for Google Cloud Storage on loopback, with as much of its JSON API as our clients use.

It has generations, preconditions, ranges, pages and resumable uploads, and can misbehave.
"""

import contextlib
import itertools
import json
import re
import socket
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

# The buckets, and what a client may do in each.
RIGHTS = {
    "runs": {"list", "read", "write"},
    "read-only": {"list", "read"},
    "unlisted": {"read"},
    "private": set(),
}
FAULTS = 429, 503, "no answer", "half an answer"  # the last two come after the work is done
_PAGE = 7
_PATH = re.compile(r"(?:/download|/upload)?/storage/v1/b/([^/]+)(/o)?(?:/(.+))?")


class Blob(NamedTuple):
    content: bytes
    generation: int


class Store(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.blobs, self.uploads, self.lock = {}, {}, threading.Lock()
        self.generations = itertools.count(time.time_ns() // 1000)
        self.faults = iter(())  # one for each request: None, or one of FAULTS
        self.dealt = []
        self.latency = 0  # seconds that each request waits
        self.served = []  # the name and the size of each download

    @property
    def environment(self):
        """Keeps gcsfs, TensorStore and google-auth here. They read it once."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{self.address}",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "1",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.address}",
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "x",
            "GOOGLE_APPLICATION_CREDENTIALS": "/no/credentials",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(
                ["GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"], self.address
            ),
        }

    def put(self, url, content):
        self.blobs[url.removeprefix("gs://")] = Blob(content, next(self.generations))

    def files(self, url):
        """The contents under a folder, by their names in it."""
        start = url.removeprefix("gs://") + "/"
        blobs = sorted(self.blobs.copy().items())
        return {k.removeprefix(start): v.content for k, v in blobs if k.startswith(start)}

    @contextlib.contextmanager
    def failing(self, faults):
        """Yields the list of those that were dealt."""
        self.faults, self.dealt = iter(faults), []
        try:
            yield self.dealt
        finally:
            self.faults = iter(())

    def handle_error(self, *_):
        pass  # a client was killed


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.latency)
        with self.server.lock:
            if fault := next(self.server.faults, None):
                self.server.dealt.append(fault)
            status, content, headers = _error(fault) if fault in (429, 503) else self.answer(body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        if fault != "no answer":
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if fault == "half an answer" else content)
        if isinstance(fault, str):
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, body):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        if not (match := _PATH.fullmatch(url.path)) or match[1] not in RIGHTS:
            return _error(404)
        bucket, key = match[1], urllib.parse.unquote(match[3] or "")
        right = "write" if self.command != "GET" else "read" if key else "list"
        if right not in RIGHTS[bucket]:
            return _error(403)
        if self.command in ("POST", "PUT"):
            return self.upload(bucket, query, body)
        if not key:
            return 200, self.listing(bucket, query) if match[2] else {"name": bucket}, {}
        blob = self.server.blobs.get(f"{bucket}/{key}")
        if refusal := _unmet(query, blob):
            return refusal
        if not blob or query.get("generation", str(blob.generation)) != str(blob.generation):
            return _error(404 if "list" in RIGHTS[bucket] else 403)
        if self.command == "DELETE":
            del self.server.blobs[f"{bucket}/{key}"]
            return 204, b"", {}
        if query.get("alt") == "media":
            answer = _media(blob, self.headers.get("Range"))
            self.server.served.append((key, len(answer[1])))
            return answer
        return 200, _described(bucket, key, blob), {}

    def listing(self, bucket, query):
        prefix, entries = query.get("prefix", ""), {}
        for name, blob in sorted(self.server.blobs.items()):
            key = name.removeprefix(f"{bucket}/")
            in_range = query.get("startOffset", "") <= key < query.get("endOffset", "\U0010ffff")
            if name.startswith(f"{bucket}/{prefix}") and in_range:
                end = key.find("/", len(prefix)) + 1 if query.get("delimiter") else 0
                entries[key[:end] or key] = None if end else _described(bucket, key, blob)
        left = [key for key in entries if key > query.get("pageToken", "")]
        page = left[: min(int(query.get("maxResults", _PAGE)), _PAGE)]
        found = {
            "kind": "storage#objects",
            "items": [entries[key] for key in page if entries[key]],
            "prefixes": [key for key in page if not entries[key]],
        }
        return found | ({"nextPageToken": page[-1]} if page != left else {})

    def upload(self, bucket, query, body):
        if "upload_id" in query:
            return self.next_part(bucket, self.server.uploads[query["upload_id"]], body)
        if query["uploadType"] == "resumable":
            number = str(next(self.server.generations))
            self.server.uploads[number] = query | json.loads(body or "{}") | {"content": b""}
            location = f"http://{self.server.address}{self.path}&upload_id={number}"
            return 200, b"", {"Location": location}
        if query["uploadType"] == "multipart":
            boundary = body.partition(b"\n")[0]
            _, about, content, _ = body.split(boundary)
            query |= json.loads(about.partition(b"\n\n")[2])
            body = content.partition(b"\n\n")[2].removesuffix(b"\n")
        return self.store(bucket, query, body)

    def next_part(self, bucket, upload, body):
        first, total = re.fullmatch(r"bytes (\d*).*/(.+)", self.headers["Content-Range"]).groups()
        if first:
            upload["content"] = upload["content"][: int(first)] + body
        if total != str(size := len(upload["content"])):
            return 308, b"", {"Range": f"bytes=0-{size - 1}"}
        if "result" not in upload:  # the last part may come twice
            upload["result"] = self.store(bucket, upload, upload["content"])
        return upload["result"]

    def store(self, bucket, query, content):
        name = f"{bucket}/{query['name']}"
        if refusal := _unmet(query, self.server.blobs.get(name)):
            return refusal
        self.server.put(name, content)
        return 200, _described(bucket, query["name"], self.server.blobs[name]), {}

    def log_message(self, *_):
        pass


def _unmet(query, blob):
    generation = str(blob.generation if blob else 0)
    if query.get("ifGenerationMatch", generation) != generation:
        return _error(412)
    if blob and query.get("ifGenerationNotMatch") == generation:
        return 304, b"", {}
    return None


def _media(blob, wanted):
    size, headers = len(blob.content), {"x-goog-generation": blob.generation}
    if not wanted:
        return 200, blob.content, headers
    first, last = wanted.removeprefix("bytes=").split("-")
    start = int(first) if first else max(size - int(last), 0)
    end = min(int(last) + 1, size) if first and last else size
    if start >= size:
        return 416, {"error": {"code": 416, "message": "The range is not satisfiable"}}, {}
    return (
        206,
        blob.content[start:end],
        headers | {"Content-Range": f"bytes {start}-{end - 1}/{size}"},
    )


def _described(bucket, key, blob):
    when = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(blob.generation // 10**6))
    return {
        "kind": "storage#object",
        "bucket": bucket,
        "name": key,
        "size": str(len(blob.content)),
        "generation": str(blob.generation),
        "metageneration": "1",
        "timeCreated": when,
        "updated": when,
    }


def _error(status):
    message = "No such object" if status == 404 else BaseHTTPRequestHandler.responses[status][0]
    return status, {"error": {"code": status, "message": message}}, {}
