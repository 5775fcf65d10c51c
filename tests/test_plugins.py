"""Registering parts, and the ways in which their code arrives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gshard_moe
from gshard_moe import UserError, plugins
from gshard_moe.config import DataConfig, RoutingConfig
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.layers import MoE
from gshard_moe.routing import Languages, Router, TopK, assign_slots
from gshard_moe.sharding import make_mesh
from gshard_moe.training import Outcome, Term
from gshard_moe.training.loss import losses
from tests.training.test_step import program

READER = """
import gshard_moe

@gshard_moe.register_reader({name!r})
def read(file):
    yield {record}
"""


def pairs(path):
    [bitext] = training_corpus(DataConfig(train=str(path), directions="de-en"))
    return list(bitext.lines())


@gshard_moe.register_router("expert_for_target")
class ExpertForTarget(Router):
    def __call__(self, tokens, capacity):
        expert_GS1 = tokens.languages.target[..., None]
        routing = assign_slots(tokens, expert_GS1, jnp.ones(expert_GS1.shape), capacity)
        return routing, {"one": jnp.ones(tokens.padding_GS.shape)}


@pytest.mark.parametrize(("factor", "served"), [(None, 7), (2.0, 4)])
@pytest.mark.eight_devices
def test_a_router_makes_its_own_choices_on_a_mesh(factor, served):
    config = RoutingConfig(
        router="expert_for_target", top_k=1, group_size=8, capacity_factor=factor
    )
    layer = MoE(6, 10, 4, routing=config, rngs=nnx.Rngs(0))
    x_BLM = np.random.default_rng(0).normal(size=(8, 8, 6)).astype(np.float32)
    padding_BL = np.tile(np.arange(8) == 7, (8, 1))
    target_B = np.arange(8) % 4
    with jax.set_mesh(make_mesh("data=2,expert=4")):
        languages = Languages(0, target_B[:, None])
        apply = nnx.jit(lambda layer: layer(x_BLM, padding_BL, train=True, languages=languages))
        y_BLM, stats = apply(layer)
    wi, wo = (np.asarray(w[...])[target_B] for w in (layer.wi, layer.wo))
    expected_BLM = np.maximum(x_BLM @ wi, 0) @ wo * (np.arange(8) < served)[:, None]
    np.testing.assert_allclose(y_BLM, expected_BLM, atol=1e-5)
    assert (stats.tokens, stats.load.tolist(), stats.dropped) == (56, [14] * 4, 8 * (7 - served))
    assert stats.loss_sums == {"one": 56}


def test_an_entry_point_is_loaded_when_its_part_is_asked_for(tmp_path, monkeypatch):
    record = {"German": "a", "en": "b"}
    (tmp_path / "my_formats.py").write_text(READER.format(name="installed", record=record))
    (info := tmp_path / "my_formats-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-formats\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[gshard_moe.plugins]\nmine = my_formats\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugins._load_entry_points.cache_clear()
    (tmp_path / "t.installed").touch()
    assert pairs(tmp_path / "t.installed") == [("a", "b")]


def test_an_edited_reader_reads_again_and_its_records_are_checked(tmp_path):
    plugin, corpus = tmp_path / "plugin.py", tmp_path / "t.edited"

    corpus.touch()

    def write(record):
        plugin.write_text(READER.format(name="edited", record=record))

    write({"de": "a", "en": "b"})
    gshard_moe.load_plugin(plugin)
    write({"de": "new", "en": "b"})
    assert pairs(corpus) == [("a", "b")]  # which must not be cached as the new code's result
    gshard_moe.load_plugin(plugin)
    assert pairs(corpus) == [("new", "b")]
    write(("a", "b"))
    gshard_moe.load_plugin(plugin)
    with pytest.raises(UserError, match="A record is a dict of texts"):
        pairs(corpus)


def test_a_router_that_is_defined_again_replaces_the_old_one():
    for _ in range(2):

        @gshard_moe.register_router("again")
        class Again(TopK):
            pass

        step = program(None, "model.routing.router=again")
        model = nnx.merge(step.graph, step.state_shapes.weights)
        assert type(model.decoder.repeats[0].blocks[-1].feed_forward.router) is Again


def test_a_choice_of_a_missing_expert_counts_as_dropped():
    config = RoutingConfig(router="expert_for_target", top_k=1)
    layer = MoE(6, 10, 4, routing=config, rngs=nnx.Rngs(0))
    y_LM, stats = layer(jnp.ones((3, 6)), languages=Languages(0, jnp.array([3, 4, -1])))
    assert np.asarray(y_LM).any(1).tolist() == [True, False, False] and stats.dropped == 1


def test_state_that_training_would_spoil_is_refused():
    @gshard_moe.register_router("stateful")
    class Stateful(TopK):
        def __init__(self, spec, rngs):
            self.projection = nnx.Variable(jnp.ones(2))

    with pytest.raises(UserError, match=r"Stateful\.projection is no float32 nnx\.Param"):
        MoE(6, 10, 4, routing=RoutingConfig(router="stateful"), rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--set=model.routing.router=topk", "Did you mean 'top_k'"),
        ("--set=model.routing.router=os.system", "router 'os.system' is not registered"),
        ("--set=model.routing.options.heat=1", "Bad options for the router 'top_k'"),
        ("--set=train.objective=mine", "objective 'mine' is not registered"),
        ("--set=train.objective_options.heat=1", "unexpected keyword argument 'heat'"),
        (f"--set=data.train={{path: {__file__}, format: mine}}", "reader 'mine' is not registered"),
        ("--plugin=missing.py", "No Python file missing.py"),
    ],
)
def test_a_missing_part_is_named_and_nothing_is_written(flag, words, tmp_path, refusal):
    assert words in refusal("train", "--config=tiny", f"--workdir={tmp_path / 'run'}", flag)
    assert not (tmp_path / "run").exists()


def test_a_name_has_one_owner():
    with pytest.raises(UserError, match="Choose another name"):
        gshard_moe.register_router("top_k")(ExpertForTarget)


@pytest.mark.parametrize(
    ("terms", "message"),
    [({"loss": Term(jnp.ones(()))}, "already called"), ({"mine": Term(jnp.ones(2))}, "its sum")],
)
def test_bad_terms(terms, message):
    with pytest.raises(UserError, match=message):
        losses(Outcome(terms, {}), {"target": 1}, RoutingConfig())
