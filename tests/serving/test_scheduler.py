import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from gshard_moe import Translator
from gshard_moe.config import Direction, load_config
from gshard_moe.data.corpus.discovery import held_out_corpus
from gshard_moe.decoding import program
from gshard_moe.decoding.engine import Batch
from gshard_moe.serving.scheduler import ABANDONED, Abandoned, SharedEngine, _Call
from gshard_moe.sharding import make_mesh


@pytest.fixture(
    scope="module", params=[1, pytest.param(8, marks=[pytest.mark.slow, pytest.mark.eight_devices])]
)
def shared(trained, request):
    mesh = make_mesh(devices=jax.devices()[: request.param], num_experts=4)
    translator = Translator.load(trained, mesh=mesh, overrides=["decode.batch_size=32"])
    translator.engine = SharedEngine(translator.model)
    translator.engine.start(Direction("de", "en"), has_terms=True)
    with contextlib.closing(translator.engine):
        yield translator


@pytest.fixture(scope="module")
def lines():
    [german, *_] = held_out_corpus(load_config("tiny").data, "test", [])
    return [line[0] for line in german.lines()][:60]


def test_answers_are_those_of_translate_and_nothing_is_compiled(shared, lines, monkeypatch):
    asked = [
        (lines[i : i + size], 1 + i % 3, {"glossary": {"Tagen": "week"} if i % 2 else None})
        for i, size in zip(range(0, 60, 3), [1, 3, 30, 2] * 5, strict=True)
    ]
    asked.append((["vor 12 Tagen"], 2, {"glossary": {"Tagen": "week"}}))

    def texts(translator, sources, n, options):
        found = translator.nbest(sources, n, "en", "de", **options)
        return [[text for text, _ in own] for own in found]

    alone = Translator(shared.model)
    expected = [texts(alone, *own) for own in asked]
    monkeypatch.setattr(program, "_admit", None)
    with ThreadPoolExecutor(len(asked)) as pool:
        assert list(pool.map(lambda own: texts(shared, *own), asked)) == expected


def test_a_short_call_overtakes_a_long_one_which_can_be_abandoned(shared, lines):
    left, before = threading.Event(), shared.translate(lines[:20])

    def long():
        ABANDONED.set(left)
        shared.translate(lines * 400)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(long)
        while not (shared.engine.sentences or running.done()):
            time.sleep(0.001)
        assert shared.translate(lines[:1]) == before[:1] and not running.done()
        left.set()
        assert isinstance(running.exception(), Abandoned)
    assert not any(batch.slots.running for batch in shared.engine._batches.values())
    assert shared.translate(lines[:20]) == before


def test_it_outlives_a_failure(shared, lines, monkeypatch):
    before = shared.translate(lines[:3])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Batch, "advance", lambda *_: 1 / 0)
        shared.translate(lines[:3])
    assert shared.translate(lines[:3]) == before


def test_waiting_calls_are_served_in_order(trained):
    engine = SharedEngine(Translator.load(trained).model)
    calls = [_Call([], []) for _ in range(3)]
    for call in calls:
        engine._inbox.put(call)
    assert engine._receive() and list(engine._calls) == calls
