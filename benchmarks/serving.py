"""The server with t5-small, on loopback: its speed, its delay, and how it bears too much work.

    python benchmarks/serving.py --text=news.en over_translate lone_request

`over_ctranslate2` needs the extra `bench`, and `overload` takes ten minutes.
"""

import asyncio
import collections
import contextlib
import functools
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import gshard_moe
import timing

MODEL = "google-t5/t5-small"
KEYS = ("over_translate", "over_ctranslate2", "lone_request", "overload")
SENTENCES, CLIENTS, ROUNDS = 640, 32, 3
SHORT = "Thank you very much."
BAD = [b"{", b'{"q": 1}', b'{"q": "a", "source": "en", "target": "tlh"}', b" " * 300_000]


class Server(NamedTuple):
    port: int
    process: psutil.Process


@contextlib.contextmanager
def started(*arguments: object) -> Iterator[Server]:
    command = [sys.executable, *map(str, arguments)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (ready := re.search(r"Ready at \S+:(\d+)\n", Path(log.name).read_text())):
                assert process.poll() is None, Path(log.name).read_text()
                time.sleep(0.1)
            yield Server(int(ready[1]), psutil.Process(process.pid))
        finally:
            process.kill()


def body(text: str) -> bytes:
    return json.dumps({"q": text, "source": "en", "target": "de"}).encode()


async def post(server: Server, content: bytes) -> tuple[int, Any]:
    """A client of a few lines, as it shares the cores with the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    with contextlib.closing(writer):
        head = "POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        length = int(re.search(r"content-length: (\d+)", head)[1])
        return int(head.split()[1]), json.loads(await reader.readexactly(length))


def served(server: Server, lines: Sequence[str], clients: int = CLIENTS) -> list[str]:
    """Each client sends one sentence at a time."""
    waiting, found = iter(enumerate(lines)), {}

    async def client() -> None:
        for i, line in waiting:
            found[i] = (await post(server, body(line)))[1]["translatedText"]

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(all_clients())
    return [found[i] for i in range(len(lines))]


@contextlib.contextmanager
def best_peer(run: Path, lines: Sequence[str], notes: dict[str, Any]) -> Iterator[Server]:
    import ctranslate2

    from ctranslate2_peer import CORES, LIBRARIES

    ctranslate2.converters.TransformersConverter(MODEL).convert(str(folder := run.parent / "peer"))
    program = Path(__file__).with_name("serving_peer.py"), run, folder

    @functools.cache
    def seconds(settings: tuple[str, int, int]) -> float:
        with started(*program, *settings) as server:
            served(server, lines[:8])
            start = time.perf_counter()
            served(server, lines[: 4 * CLIENTS])
            return time.perf_counter() - start

    library, *_ = min(((name, CORES, 16) for name in LIBRARIES), key=seconds)
    best = min(itertools.product([library], {1, CORES}, (4, 8, 16, 32)), key=seconds)
    notes["peer"] = "{}, {} workers, batches of up to {}".format(*best)
    with started(*program, *best) as server:
        served(server, lines[:8])
        yield server


async def overload(server: Server, expected: dict[str, str], rate: float, seconds: float) -> Any:
    """Requests come at `rate`, whatever the server does. One in ten more is bad, or is dropped."""
    draw, outcomes, megabytes = random.Random(0), collections.Counter(), []

    async def good(text: str) -> None:
        status, answer = await post(server, body(text))
        is_right = answer.get("translatedText") == expected[text]
        outcomes["refused" if status == 429 else "right" if is_right else "wrong"] += 1

    async def bad(text: str) -> None:
        status, _ = await post(server, draw.choice(BAD))
        outcomes["bad" if status in (400, 413, 429) else "wrong"] += 1

    async def dropped(text: str) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(post(server, body(text)), draw.random())
        outcomes["dropped"] += 1

    async def counted(request: Any) -> None:
        try:
            await asyncio.wait_for(request(draw.choice(list(expected))), 300)
        except (OSError, EOFError):
            outcomes["lost"] += 1

    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for i in range(round(rate * seconds)):
            await asyncio.sleep(start + i / rate - time.perf_counter())
            for request in [good, *([draw.choice([bad, dropped])] if i % 10 == 0 else [])]:
                group.create_task(counted(request))
            if i >= len(megabytes) * rate * seconds / 10:
                megabytes.append(server.process.memory_info().rss >> 20)
    return {"wrong": 0, "lost": 0, **outcomes, "megabytes in each tenth": megabytes}


def main() -> None:
    parser = timing.command_line(__doc__, KEYS)
    parser.add_argument("--text", type=Path, required=True, help="English sentences")
    parser.add_argument("--minutes", type=float, default=10, help="of overload")
    arguments = parser.parse_args()
    keys, lines = arguments.keys, arguments.text.read_text("utf-8").splitlines()[:SENTENCES]
    seconds, ratios, notes = {}, {}, {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        gshard_moe.import_model(MODEL, run := Path(scratch, "ours"))
        command = "-m", "gshard_moe", "serve", f"--workdir={run}", "--port=0"
        os.environ.pop("GSHARD_MOE_API_KEY", None)
        server, translator = stack.enter_context(started(*command)), gshard_moe.Translator.load(run)
        expected = translator.translate(lines, "de")

        def ours() -> None:
            assert served(server, lines) == expected

        rivals = {"over_translate": lambda: translator.translate(lines, "de")}
        with contextlib.ExitStack() as peers:
            if "over_ctranslate2" in keys:
                peer, theirs = peers.enter_context(best_peer(run, lines, notes)), []
                rivals["over_ctranslate2"] = lambda: theirs.append(served(peer, lines))
            if rivals := {key: rival for key, rival in rivals.items() if key in keys}:
                served(server, lines[: 2 * CLIENTS])
                seconds |= timing.alternate({"serve": ours, **rivals}, ROUNDS, are_warm=True)
                ratios = {key: timing.ratio(seconds, key, "serve") for key in rivals}
            if "over_ctranslate2" in keys:
                notes["identical lines"] = sum(map(str.__eq__, theirs[0], expected)) / len(lines)
                notes["words, peer and ours"] = [
                    len(" ".join(x).split()) for x in (theirs[0], expected)
                ]
        if "lone_request" in keys:
            own = {"lone, served": lambda: served(server, [SHORT], 1)}
            own["lone, translate"] = lambda: translator.translate([SHORT], "de")
            seconds |= (lone := timing.alternate(own, 50))
            delays = (a - b for a, b in zip(*lone.values(), strict=True))
            notes["lone_request_ms"] = 1000 * statistics.median(delays)
        if "overload" in keys:
            served(server, lines[: 4 * CLIENTS], 4 * CLIENTS)  # a slot takes memory once used
            rate = 2 * len(lines) / timing.alternate({"": ours}, 1, are_warm=True)[""][0]
            right = dict(zip(lines, expected, strict=True))
            notes["overload"] = asyncio.run(overload(server, right, rate, 60 * arguments.minutes))
    timing.report(seconds, ratios, **notes)


if __name__ == "__main__":
    main()
