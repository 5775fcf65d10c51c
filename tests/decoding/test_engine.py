"""The engine with the native kernels on one device, and with the reference on eight."""

import copy
import gc

import jax
import numpy as np
import pytest

from gshard_moe import TrainedModel, register_router
from gshard_moe.config import Direction, load_config
from gshard_moe.data.batching.batches import in_batches
from gshard_moe.data.batching.packing import pack
from gshard_moe.data.corpus.discovery import held_out_corpus
from gshard_moe.decoding import program
from gshard_moe.decoding.beam_search import length_penalty
from gshard_moe.decoding.engine import Engine
from gshard_moe.decoding.slots import Request
from gshard_moe.kernels.native import library
from gshard_moe.routing import TopK
from gshard_moe.sharding import make_mesh

DIRECTION = Direction("de", "en")


@pytest.fixture(
    scope="module", params=[1, pytest.param(8, marks=[pytest.mark.slow, pytest.mark.eight_devices])]
)
def model(trained, request):
    mesh = make_mesh(devices=jax.devices()[: request.param], num_experts=4)
    return TrainedModel.load(trained, mesh=mesh)


@pytest.fixture(scope="module")
def engine(model):
    return Engine(model)


@pytest.fixture(scope="module")
def decode(model):
    """With few slots, so that each is used many times."""
    return model.config.decode.updated(batch_size=8)


@pytest.fixture(scope="module")
def requests(model):
    corpus = held_out_corpus(load_config("tiny").data, "test", [])
    texts = [line[0] for bitext in corpus for line in bitext.lines()]
    sources = model.vocabulary.encode_pairs(DIRECTION, texts, texts, None)[0]
    return [Request(ids, DIRECTION, (), (i, 0)) for i, ids in enumerate(sources) if len(ids) <= 32]


@pytest.fixture(scope="module")
def best(engine, requests, decode):
    return [output for [output] in engine(requests, decode)]


def test_scores_are_those_of_the_training_pass(model, requests, decode, best):
    end = model.vocabulary.ends[1]
    rows = [pack([r.source], [[*o.ids, end]], 96) for r, o in zip(requests, best, strict=True)]
    rows = np.concatenate(rows)[:40]
    [batch] = in_batches({DIRECTION: rows}, 40, model.vocabulary, model.config.model.routing)

    def logprobs(weights, batch):
        module = copy.copy(model)
        module.weights = weights
        module = module.module()
        logprob_BLV = jax.nn.log_softmax(module.embedding.logits(module(batch)[0]))
        logprob_BL = jax.numpy.take_along_axis(logprob_BLV, batch["target"][..., None], 2)[..., 0]
        return (logprob_BL * (batch["target_segment"] > 0)).sum(1)

    length_B = np.array([len(output.ids) + 1 for output in best[:40]])
    expected_B = model.placement.jit(logprobs)(model.weights, batch)
    expected_B = expected_B / length_penalty(length_B, decode.length_penalty)
    np.testing.assert_allclose([output.score for output in best[:40]], expected_B, atol=1e-4)


def test_a_sentence_does_not_depend_on_those_that_had_its_slot(engine, requests, decode, best):
    assert len(requests) > 64
    alone = [engine([request], decode)[0][0].ids for request in requests[::8]]
    assert alone == [output.ids for output in best[::8]]


def test_outputs_begin_with_their_prefix(engine, requests, decode, best):
    prefixes = [best[0].ids[:2], best[5].ids, best[2].ids * 40]
    asked = [r._replace(prefix=p) for r, p in zip(requests, prefixes, strict=False)]
    own, other, long = (output for [output] in engine(asked, decode))
    assert own.ids == best[0].ids and own.score == pytest.approx(best[0].score, abs=1e-5)
    assert other.ids[: len(prefixes[1])] == prefixes[1] != best[1].ids
    assert long.ids == prefixes[2] and long.is_cut and not own.is_cut


def test_samples_depend_on_the_seed_and_the_stream_alone(engine, requests, decode):
    def drawn(requests, **options):
        found = engine(requests, decode.updated(temperature=2.0, **options), 2)
        return [[output.ids for output in outputs] for outputs in found]

    samples = drawn(requests[:20])
    assert drawn(requests[5:9][::-1]) == samples[5:9][::-1]
    assert drawn(requests[:20], seed=1) != samples
    assert drawn([r._replace(stream=(0, 1)) for r in requests[:20]]) != samples
    assert any(first != second for first, second in samples)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_lower_precision_changes_scores_a_little(engine, requests, decode, best, precision):
    found = [output for [output] in engine(requests, decode.updated(precision=precision))]
    assert np.mean([a.ids == b.ids for a, b in zip(found, best, strict=True)]) > 0.9
    gap_N = np.abs([a.score - b.score for a, b in zip(found, best, strict=True)])
    assert 1e-5 < np.median(gap_N) < 0.03


def test_new_weights_are_used_and_nothing_is_traced_again(model, requests, decode, monkeypatch):
    traces, admit = [], program._admit
    monkeypatch.setattr(program, "_admit", lambda *args: traces.append(1) or admit(*args))
    engine, decode = Engine(own := copy.copy(model)), decode.updated(length_penalty=0.77)  # new
    before = engine(requests, decode)
    shapes = 1 if model.mesh.size == 1 and library.available() else 2  # the lengths 16 and 32
    assert len(traces) == shapes
    own.weights = jax.tree.map(lambda w: w * 0.5, model.weights)
    assert engine(requests[:3], decode.updated(seed=3)) != before[:3]
    assert Engine(model)(requests, decode) == before and len(traces) == shapes


def test_a_huge_batch_and_a_second_length_change_nothing(engine, requests, decode, best):
    long = requests[0]._replace(source=[*requests[0].source[:-1] * 140][:140], stream=(2**31, 0))
    found = engine([long, *requests[:9]], decode.updated(batch_size=10**6))
    assert [output.ids for [output] in found[1:]] == [output.ids for output in best[:9]]


@register_router("with_a_list")
class WithAList(TopK):
    def __init__(self, spec, rngs):
        super().__init__(spec, rngs)
        self.notes = [{"unhashable": 1}]


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_router_may_hold_what_cannot_be_hashed(model, engine, requests, decode, precision):
    own, decode = copy.copy(model), decode.updated(precision=precision)
    config = load_config("tiny", ["model.routing.router=with_a_list"])
    own.graph = TrainedModel(config, model.vocabulary, {}, model.mesh).graph
    assert Engine(own)(requests[:3], decode) == engine(requests[:3], decode)


def test_packed_weights_last_no_longer_than_the_weights_or_the_engine(model, requests, decode):
    def held():
        return sum(x.nbytes for x in jax.live_arrays())

    engine = Engine(own := copy.copy(model))
    gc.collect()
    gc.disable()
    try:
        before, own.weights = held(), jax.tree.map(lambda w: w + 0, model.weights)
        engine(requests[:1], decode)
        own.weights = model.weights
        assert held() == before
        engine(requests[:1], decode)
        assert (held() > before) == (model.mesh.size == 1 and library.available())
        del engine
        assert held() == before
    finally:
        gc.enable()
