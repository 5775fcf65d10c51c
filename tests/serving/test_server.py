"""The real command, on loopback."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from libretranslatepy import LibreTranslateAPI
from playwright.sync_api import expect, sync_playwright

from gshard_moe import Translator
from gshard_moe.serving.api import MOST_BYTES, MOST_REQUESTS
from gshard_moe.serving.service import MOST_LINES
from tests.commands import argv
from tests.report.test_page import HOSTILE, QUIET

GERMAN = {"q": "vor 12 Tagen", "source": "de", "target": "en"}

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def serving(run, log, *flags, **variables):
    command = argv("serve", f"--workdir={run}", "--port=0", *flags)
    with open(log, "w") as file:
        process = subprocess.Popen(command, stderr=file, env=os.environ | variables)
    try:
        while not (ready := re.search(r"Ready at (\S+:(\d+))\n", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        yield types.SimpleNamespace(url=ready[1], port=int(ready[2]), process=process, log=log)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module", autouse=True)
def _no_proxy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        yield


@pytest.fixture(scope="module")
def server(trained, tmp_path_factory):
    with serving(trained, tmp_path_factory.mktemp("server") / "log") as found:
        yield found


def post(server, path="translate", **options):
    return requests.post(f"{server.url}/{path}", timeout=120, **options)


def sent(server, body):
    """A connection whose request has not been answered yet."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.request("POST", "/translate", json.dumps(body), {"Content-Type": "application/json"})
    return connection


def wait_for(server, gauge, is_reached, **options):
    for _ in range(3000):
        text = requests.get(f"{server.url}/metrics", timeout=60, **options).text
        if is_reached(float(re.search(rf"^gshard_moe_{gauge} (\S+)", text, re.MULTILINE)[1])):
            return
        time.sleep(0.01)
    pytest.fail(text)


def test_a_public_client(server):
    client = LibreTranslateAPI(server.url)
    assert client.translate("vor 12 Tagen", "de", "en") == "12 days ago"
    assert client.detect("Das war vor zwölf Tagen")[0]["language"] == "de"
    assert {"code": "de", "name": "German", "targets": ["en"]} in client.languages()
    assert requests.get(f"{server.url}/health", timeout=60).json() == {"status": "ok"}


def test_lists_detection_alternatives_and_html(server, trained):
    texts = ["vor 12 Tagen", "il y a 3 heures"]
    answer = post(server, json={"q": texts, "source": "auto", "target": "en", "alternatives": 2})
    found, expected = answer.json(), Translator.load(trained).nbest(texts, 3)
    assert found["translatedText"] == [own[0].text for own in expected]
    assert found["alternatives"] == [[text for text, _ in own[1:]] for own in expected]
    assert [own["language"] for own in found["detectedLanguage"]] == ["de", "fr"]

    def translated(q, **others):
        return post(server, data=GERMAN | {"q": q} | others).json()["translatedText"]

    assert translated(" vor 12 Tagen\r\n\r\n3\n", source="de-AT") == " 12 days ago\r\n\r\n3\n"
    assert translated("<p>vor 12\nTagen</p>", format="html") == "<p>12 days ago</p>"
    raw = {"data": "q=Größe&source=de&target=de".encode()}
    assert post(server, **raw).json() == {"translatedText": "Größe"}
    raw = {"data": "q=Gr%F6%DFe&source=de&target=de"}
    assert "not UTF-8" in post(server, **raw).json()["error"]
    twice = GERMAN | {"q": [GERMAN["q"]] * 2}
    assert post(server, params=twice).json() == {"translatedText": ["12 days ago"] * 2}
    name = '<b (click)="go()" translate="no">Mai</b>'
    assert translated(f"vor {name} Tagen", format="html").count(name) == 1
    assert "[X12X]" in translated("vor [X12X] Tagen")
    probe = {"q": ["test"], "source": "en", "target": "de"}
    assert post(server, json=probe).json() == {"translatedText": ["test"]}
    form = {name: (None, value) for name, value in GERMAN.items()}
    assert post(server, files=form).json() == {"translatedText": "12 days ago"}


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (GERMAN | {"q": ""}, 400, "missing q parameter"),
        (GERMAN | {"q": ["a", 1]}, 400, "list of texts"),
        (GERMAN | {"target": None}, 400, "missing target parameter"),
        (GERMAN | {"source": "tlh"}, 400, "tlh is not supported"),
        (GERMAN | {"target": "fr"}, 400, "is not available as a target language"),
        (GERMAN | {"format": "pdf"}, 400, "pdf format is not supported"),
        (GERMAN | {"alternatives": "many"}, 400, "is not a number"),
        (GERMAN | {"q": "\ud800"}, 400, "Invalid JSON"),
        (["q"], 400, "Invalid JSON"),
        (GERMAN | {"q": "a" * MOST_BYTES}, 413, "exceeds the limit"),
        (GERMAN | {"q": ["a\n" * MOST_LINES]}, 413, "lines"),
    ],
)
def test_errors(server, body, status, message):
    answer = post(server, json=body)
    assert answer.status_code == status and message in answer.json()["error"]


def test_a_body_without_a_length_has_the_same_limit(server):
    assert post(server, data=iter([b"q=", b"a" * MOST_BYTES])).status_code == 413


def test_another_sites_name_is_refused(server):
    assert post(server, json=GERMAN, headers={"Host": "example.org"}).status_code == 403


@pytest.mark.parametrize(("count", "spaces"), [(2 * MOST_REQUESTS, 0), (64, MOST_BYTES // 2)])
def test_a_full_queue_refuses_and_clients_that_leave_free_it(server, count, spaces):
    body = GERMAN | {"q": "vor 12 Tagen\n" * (1000 if spaces else 150) + " " * spaces}
    with ThreadPoolExecutor(32) as pool:
        connections = list(pool.map(sent, [server] * count, [body] * count))
    refused = connections[-1].getresponse()
    assert refused.status == 429 and "Slowdown" in json.load(refused)["error"]
    for connection in connections:
        connection.close()
    wait_for(server, "requests", lambda count: count == 0)
    wait_for(server, "sentences", lambda count: count == 0)
    assert 'status="499"' in requests.get(f"{server.url}/metrics", timeout=60).text
    assert post(server, params=GERMAN).json() == {"translatedText": "12 days ago"}
    assert "Tagen" not in server.log.read_text() and "Error" not in server.log.read_text()


def test_the_page(server):
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        page, urls, errors = browser.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        page.select_option("#source", "de")
        page.fill("#text", "vor 12 Tagen")
        page.check("#experts")
        page.click("button")
        expect(page.locator("#translation")).to_have_value("12 days ago")
        assert page.locator("caption").all_inner_texts() == ["source", "target"]
        assert re.search(r"days\t\d, \d", page.inner_text("#routes"))
        assert page.is_hidden("#key")

        page.fill("#text", HOSTILE)
        page.click("button")
        expect(page.locator("#translation")).to_have_value(re.compile("<script>.*<img src=x"))
        assert page.title() == "gshard-moe" and not page.locator("img").count()
        assert not errors and all(url.startswith(server.url) for url in urls)


def test_a_key_a_glossary_and_sigterm(trained, tmp_path, write):
    glossary = write("terms.tsv", "de\ten\nTagen\tweek\n")
    flags = f"--api_key_file={write('key', chr(0xFEFF) + 'secret' + chr(10))}"
    with serving(trained, tmp_path / "log", flags, f"--glossary={glossary}") as server:
        assert post(server, json=GERMAN).status_code == 400
        assert post(server, json=GERMAN | {"api_key": "sécret"}).status_code == 403
        assert requests.get(f"{server.url}/metrics", timeout=60).status_code == 400
        assert "week" in LibreTranslateAPI(server.url, "secret").translate(
            "vor 12 Tagen", "de", "en"
        )

        [expected] = Translator.load(trained).translate(["3 Meter"])
        connection = sent(server, GERMAN | {"q": "3 Meter\n" * 2000, "api_key": "secret"})
        wait_for(server, "requests", bool, headers={"Authorization": "Bearer secret"})
        server.process.terminate()
        assert json.load(connection.getresponse())["translatedText"] == f"{expected}\n" * 2000
        assert server.process.wait(60) == 0


def test_a_key_from_the_environment_and_an_ensemble(trained, blank, tmp_path):
    flag = f"--ensemble={trained}"
    with serving(blank, tmp_path / "log", flag, GSHARD_MOE_API_KEY="secret") as server:
        assert post(server, json=GERMAN | {"api_key": "other"}).status_code == 403
        answer = post(server, json=GERMAN | {"api_key": "secret"}).json()["translatedText"]
    assert [answer] == Translator.load(blank, ensemble=[trained]).translate([GERMAN["q"]])
    assert [answer] != Translator.load(blank).translate([GERMAN["q"]])


def test_a_client_that_stops_reading_does_not_hold_up_the_exit(trained, tmp_path):
    with serving(trained, tmp_path / "log") as server:
        padded = GERMAN | {"q": "vor 12 Tagen" + " " * (MOST_BYTES - 100), "alternatives": 3}
        body = json.dumps(padded).encode()
        head = "POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        request = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
        with socket.create_connection(("127.0.0.1", server.port), timeout=3) as client:
            with pytest.raises(TimeoutError):  # once the unread answers have filled all buffers
                client.sendall(request * 200)
            server.process.terminate()
            assert server.process.wait(120) == 0


def test_refusals_come_before_the_model_is_read(refusal, monkeypatch):
    monkeypatch.delenv("GSHARD_MOE_API_KEY", raising=False)
    assert "needs an API key" in refusal("serve", "--workdir=none", "--host=127.0.0.2")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "Cannot listen" in refusal("serve", "--workdir=none", f"--port={port}")
