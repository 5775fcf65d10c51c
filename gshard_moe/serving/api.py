"""The HTTP side of the server: routes, limits, the API key and errors. It logs no text."""

import asyncio
import contextvars
import hmac
import importlib.resources
import json
import logging
import re
import secrets
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import parse_qsl

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from gshard_moe.errors import UserError
from gshard_moe.serving.scheduler import ABANDONED, Abandoned
from gshard_moe.serving.service import Parameters, Service, TooLarge

log = logging.getLogger(__name__)

MOST_BYTES = 256 * 1024  # of a request's body
MOST_REQUESTS = 256  # that are being translated, or wait for it
MOST_QUEUED_BYTES = 8 * MOST_BYTES  # of their bodies
LOOPBACK = "127.0.0.1"

_READING_SECONDS = 20  # for a body
_LEFT = 499  # the status that nginx logs for a client that has left
_POLICY = "default-src 'none'; connect-src 'self'; script-src 'nonce-{0}'; style-src 'nonce-{0}'"

Handler = Callable[[Request], Awaitable[Response]]


class Api:
    def __init__(self, service: Service, key: str | None) -> None:
        self._service, self._key = service, key
        self._threads = ThreadPoolExecutor(MOST_REQUESTS, "request")
        self._accepted: list[int] = []  # the size of each request in progress
        self._page = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
        self._languages = service.languages.listed()

        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._seconds = prometheus.Histogram(
            "gshard_moe_request_seconds", "Time to answer", ["path", "status"], registry=registry
        )
        gauge = prometheus.Gauge("gshard_moe_requests", "Requests in progress", registry=registry)
        gauge.set_function(lambda: len(self._accepted))

        gets = {"/": self._index, "/languages": self._list, "/health": self._health}
        gets["/metrics"] = self._metrics
        posts = {"/translate": service.translate, "/detect": service.detect}
        routes = [Route(path, self._guarded(handler)) for path, handler in gets.items()]
        for path, work in posts.items():
            routes.append(Route(path, self._guarded(self._posted(work)), methods=["POST"]))
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

    async def _index(self, request: Request) -> Response:
        nonce = secrets.token_hex()
        has_experts = self._service.translator.model.config.model.num_experts > 1
        page = self._page.replace("$nonce", nonce).replace("$key", "" if self._key else "hidden")
        page = page.replace("$experts", "" if has_experts else "hidden")
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY.format(nonce)})

    async def _list(self, request: Request) -> Response:
        return JSONResponse(self._languages)

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        self._require_key(request, request.query_params)
        content = prometheus.generate_latest(self.registry)
        return Response(content, media_type=prometheus.CONTENT_TYPE_LATEST)

    def _posted(self, work: Callable[[Parameters], Any]) -> Handler:
        async def handle(request: Request) -> Response:
            body = await _body(request)
            given = await _parameters(request, body)
            self._require_key(request, given)
            size = len(body) + len(request.scope["query_string"])
            queued = sum(self._accepted) + size
            if len(self._accepted) >= MOST_REQUESTS or queued > MOST_QUEUED_BYTES:
                raise HTTPException(429, "Slowdown: the queue is full", {"Retry-After": "1"})
            self._accepted.append(size)
            try:
                return JSONResponse(await self._for_client(request, work, given))
            finally:
                self._accepted.remove(size)

        return handle

    async def _for_client(
        self, request: Request, work: Callable[[Parameters], Any], given: Parameters
    ) -> Any:
        """Works in a thread, and tells the engine if the client leaves."""
        abandoned, context = threading.Event(), contextvars.copy_context()
        context.run(ABANDONED.set, abandoned)
        leaving = asyncio.ensure_future(request.receive())
        leaving.add_done_callback(lambda _: abandoned.set())
        try:
            return await asyncio.wrap_future(self._threads.submit(context.run, work, given))
        finally:
            leaving.cancel()

    def _guarded(self, handler: Handler) -> Handler:
        async def handle(request: Request) -> Response:
            start = time.perf_counter()
            try:
                self._require_own_host(request)
                response = await handler(request)
            except Exception as error:
                response = await _refusal(request, error)
            labels = request.scope["path"], response.status_code
            self._seconds.labels(*labels).observe(time.perf_counter() - start)
            return response

        return handle

    def _require_own_host(self, request: Request) -> None:
        """Or any web page could point its own name at this machine, and read the answers."""
        host = request.headers.get("host", "").partition(":")[0].lower()
        if not self._key and host not in (LOOPBACK, "localhost"):
            raise HTTPException(403, f"Without an API key, this server is only {LOOPBACK}")

    def _require_key(self, request: Request, given: Parameters) -> None:
        bearer = re.sub("(?i)^bearer ", "", request.headers.get("authorization", ""))
        if not self._key:
            return
        if not (key := given.get("api_key") or bearer):
            raise HTTPException(400, "Please contact the server operator to get an API key")
        if not hmac.compare_digest(str(key).encode(), self._key.encode()):
            raise HTTPException(403, "Invalid API key")


async def _parameters(request: Request, body: bytes) -> Parameters:
    """From JSON or a form, and from the URL."""
    kind = request.headers.get("content-type", "").lower()
    in_url = _by_name(_fields(request.scope["query_string"]))
    if kind.startswith("application/json"):
        try:
            given = json.loads(body)
            json.dumps(given, ensure_ascii=False).encode()  # refuses half of a surrogate pair
            return {**in_url, **given}
        except (ValueError, TypeError, RecursionError):
            raise UserError("Invalid JSON format") from None

    async def replay() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    if kind.startswith("multipart/"):
        form = await Request(request.scope, replay).form(max_files=0)
        return in_url | _by_name(form.multi_items())
    return in_url | _by_name(_fields(body))


def _fields(form: bytes) -> list[tuple[str, str]]:
    """Starlette would read the raw UTF-8 of `curl -d` as Latin-1."""
    try:
        return parse_qsl(form.decode(), keep_blank_values=True, errors="strict")
    except UnicodeDecodeError:
        raise UserError("Invalid request: the text is not UTF-8") from None


def _by_name(fields: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    texts = [value for name, value in fields if name == "q"]
    return dict(fields) | ({"q": texts} if len(texts) > 1 else {})


async def _body(request: Request) -> bytes:
    too_large = TooLarge(f"Invalid request: it exceeds the limit of {MOST_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async with asyncio.timeout(_READING_SECONDS):
        async for chunk in request.stream():
            body += chunk
            if len(body) > MOST_BYTES:
                raise too_large
    return bytes(body)


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, UserError):
        return JSONResponse({"error": str(error)}, 413 if isinstance(error, TooLarge) else 400)
    if isinstance(error, TimeoutError):
        return JSONResponse({"error": "Invalid request: its body did not arrive"}, 408)
    if isinstance(error, ClientDisconnect | Abandoned):
        return Response(status_code=_LEFT)
    # An error's own message may quote the text.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("A request failed with %s.\n%s", type(error).__name__, frames)
    return JSONResponse({"error": "Cannot translate text"}, 500)
