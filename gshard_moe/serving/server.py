"""Starting and stopping the server."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence

import jax

from gshard_moe.decoding import Translator
from gshard_moe.decoding.routes import RouteTracer
from gshard_moe.errors import UserError
from gshard_moe.serving.scheduler import SharedEngine
from gshard_moe.serving.service import Service
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.storage.paths import PathName, as_path

try:
    import prometheus_client
    import uvicorn

    from gshard_moe.serving.api import LOOPBACK, Api
except ModuleNotFoundError:
    raise UserError("The server needs an extra: pip install 'gshard-moe[serve]'") from None

log = logging.getLogger(__name__)

KEY_VARIABLE = "GSHARD_MOE_API_KEY"

_STALLED_MILLISECONDS = 20_000  # a client that reads nothing for so long would hold up the exit


def serve(
    workdir: PathName,
    port: int = 5000,
    *,
    host: str = "127.0.0.1",
    api_key_file: PathName | None = None,
    step: str | int = "latest",
    glossary: PathName | None = None,
    ensemble: Sequence[PathName] = (),
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
) -> None:
    """Answers LibreTranslate's API until SIGTERM or Ctrl-C, as `serve` does with these flags."""
    key = _key(api_key_file)
    if not key and host not in (LOOPBACK, "localhost"):
        raise UserError(
            f"Others can reach --host={host}, so it needs an API key. Set {KEY_VARIABLE}, or give "
            "--api_key_file."
        )
    if jax.process_count() > 1:
        raise UserError("A server runs in one process. Start one on each machine.")
    with listening(host, port) as listener:
        translator = Translator.load(
            workdir, step, mesh=mesh, overrides=overrides, ensemble=ensemble, glossary=glossary
        )
        translator.engine = engine = SharedEngine(translator.model, translator.ensemble)
        translator.tracer = RouteTracer(translator.model, has_one_shape=True)
        service = Service(translator)
        directions = service.languages.directions
        if translator.glossary:
            translator.glossary.require_any(directions)
        log.info("Compiling")
        engine.start(directions[0], has_terms=bool(translator.glossary))
        with contextlib.closing(engine):
            service.warm_up()
            api = Api(service, key)
            about = "Sentences that are being decoded, or wait for it"
            gauge = prometheus_client.Gauge("gshard_moe_sentences", about, registry=api.registry)
            gauge.set_function(lambda: engine.sentences)
            answer(api, listener)


@contextlib.contextmanager
def listening(host: str, port: int) -> Iterator[socket.socket]:
    """It is opened before the model is, so that a port in use is refused at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or an answer waits 40 ms
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_MILLISECONDS)
    with listener:
        yield listener


def answer(api: Api, listener: socket.socket) -> None:
    """Returns after a signal, once the requests that were accepted have their answers."""
    # The access log would show a text that is sent in the URL.
    config = uvicorn.Config(api.app, access_log=False, log_level="error", lifespan="off")
    server = uvicorn.Server(config)
    host, port, *_ = listener.getsockname()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:  # which uvicorn raises again at its end
                stack.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        log.info("Ready at http://%s:%d", f"[{host}]" if ":" in host else host, port)
        server.run([listener])


def _key(file: PathName | None) -> str | None:
    if not file:
        return os.environ.get(KEY_VARIABLE, "").strip() or None
    words = as_path(file).read_bytes().decode("utf-8-sig", "replace").split()
    if len(words) != 1 or not (words[0].isascii() and words[0].isprintable()):
        raise UserError(f"{file} must hold one API key, in ASCII and without spaces.")
    return words[0]
