"""LoRA trains adapters alone, on any mesh, and its run is a model like any other."""

import json
import shutil

import jax
import numpy as np
import pytest

import gshard_moe
from gshard_moe import Trainer, Translator, UserError
from gshard_moe.layers.adapters import merged
from gshard_moe.runs.record import Record
from gshard_moe.runs.reduced import to_stored
from gshard_moe.sharding.placement import shardings
from tests import small
from tests.commands import metrics
from tests.stored import by_name, contents, weights
from tests.training.test_step import FIRST, placed, program

RAW_GRADIENTS = "train.optimizer={beta1: 0, clip_norm: null}"
ALL_PARTS = "train.lora={rank: 3, alpha: 6, parts: [attention, feed_forward, experts, embeddings]}"
MODEL = "model={width: 16, hidden: 24, activation: swiglu, shared_experts: 1}"
DROPLESS = "model.routing.capacity_factor=null"
SPANISH = (
    "data.directions=es-en",
    "train={eval_every: 0, checkpoint_every: 20, keep_checkpoints: 1}",
)


def gradients(step, weights, **base):
    state = step.initial_state()._replace(
        weights=jax.device_put(weights, shardings(step.state_shapes.weights))
    )
    state, _ = step.compile()(state, placed(step, small.batch()), *FIRST, **base)
    return by_name(jax.tree.map(lambda _, moments: moments["mu"], state.weights, state.optimizer))


@pytest.mark.slow
@pytest.mark.eight_devices
@pytest.mark.parametrize(
    ("mesh", "precision", "more"),
    [
        (None, "float32", ["model.activation=relu"]),
        (None, "int8", ["model.architecture=marian", "model.activation=gelu"]),
        ("data=2,expert=2,model=2", "bfloat16", ["sharding.layout=gspmd_2d"]),
        ("stage=2,expert=2,model=2", "float32", ["sharding.layout=pipeline", DROPLESS]),
    ],
)
def test_gradients_follow_from_those_of_the_merged_weights(mesh, precision, more):
    model = MODEL, RAW_GRADIENTS, *more
    whole, lora = (
        program(None, *model),
        program(mesh, *model, ALL_PARTS, f"train.lora.precision={precision}"),
    )
    rng, shapes = np.random.default_rng(0), lora.state_shapes.weights
    adapters = jax.tree.map(lambda x: 0.1 * rng.standard_normal(x.shape, np.float32), shapes)
    base = jax.device_get(to_stored(whole.initial_state().weights, precision))
    expected = gradients(whole, merged(base, adapters, 2))
    found = gradients(lora, adapters, base=jax.device_put(base, shardings(lora.base_shapes)))

    adapters = by_name(adapters)
    names = {name[:-2] for name in found}
    assert names == {k for k in expected if k.endswith(("table", "wq", "wk", "wv", "wi", "wo"))}
    for name in names:
        dw, a, b = 2 * expected[name], adapters[f"{name}.a"], adapters[f"{name}.b"]
        small.assert_trees_close((found[f"{name}.a"], found[f"{name}.b"]), (dw @ b.mT, a.mT @ dw))


@pytest.fixture(scope="module")
def parent(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora") / "parent"
    gshard_moe.export(trained, folder, precision="bfloat16")
    return folder


def config_for(parent, *overrides):
    return gshard_moe.load_run_config(None, [*SPANISH, *overrides], init_from=parent)


@pytest.fixture(scope="module")
def adapted(parent):
    copy = shutil.copytree(parent, parent.with_name("copy"))
    config = config_for(copy, "train.lora.rank=2", "train.steps=60", "train.eval_every=60")
    gshard_moe.train(config, folder := parent.with_name("adapted"), init_from=copy)
    shutil.rmtree(copy)
    return folder


def test_only_the_adapters_are_trained_and_saved(parent, adapted):
    before, *_, after = (line for line in metrics(adapted) if "dev_loss" in line)
    assert after["dev_loss"] < 0.8 * before["dev_loss"]
    record = Record.open(adapted)
    assert record.checkpoints.steps() == [0, 60]
    assert record.checkpoints.digest(0) == Record.open(parent).checkpoints.digest(0)
    assert record.config.train.lora.precision == record.checkpoints.precision(0) == "bfloat16"
    saved = record.checkpoints.info(60)["checksums"]
    assert {name[-2:] for name in saved["weights"]} == {".a", ".b"}
    assert len(saved["optimizer"]) == 2 * len(saved["weights"])
    assert json.loads((adapted / "run.json").read_text())["format_version"] == 3

    old, new = weights(parent), weights(adapted)
    changed = {name for name in old if not np.array_equal(old[name], new[name])}
    assert changed == {name[:-2] for name in saved["weights"]}
    assert any(old[name].ndim == 4 for name in changed)  # experts
    assert all((np.linalg.matrix_rank(new[k] - old[k], tol=1e-5) <= 2).all() for k in changed)


def test_a_resumed_run_ends_as_an_unbroken_one(parent, adapted, tmp_path):
    config = config_for(parent, "train.lora.rank=2", "train.steps=60")
    assert gshard_moe.train(config, tmp_path, [lambda step, _: step == 30], init_from=parent) == 30
    with Trainer(config, tmp_path) as trainer:
        assert {str(x.dtype) for x in jax.tree.leaves(trainer._base["embedding"])} == {"bfloat16"}
    gshard_moe.train(None, tmp_path)
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path), weights(adapted))
    with pytest.raises(UserError, match=r"train\.lora\.alpha is None there"):
        Translator.load(tmp_path, overrides=["train.lora.alpha=8"])


def test_an_export_merges_them(adapted, tmp_path):
    gshard_moe.export(adapted, tmp_path / "out")
    assert Record.open(tmp_path / "out").config.train.lora.rank is None
    expected, model = weights(adapted), gshard_moe.TrainedModel.load(adapted)
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path / "out"), expected)
    small.assert_trees_close({name: model.read(name) for name in expected}, expected, 1e-6)


def test_the_first_checkpoint_is_needed(adapted, tmp_path):
    shutil.rmtree(shutil.copytree(adapted, tmp_path / "run") / "checkpoints/0")
    before = contents(tmp_path / "run")
    longer = gshard_moe.load_run_config(overrides=["train.steps=70"], workdir=tmp_path / "run")
    for use in Translator.load, lambda folder: gshard_moe.train(longer, folder):
        with pytest.raises(UserError, match="only LoRA's adapters"):
            use(tmp_path / "run")
    assert contents(tmp_path / "run") == before


def test_a_new_target_language_adapts_the_embeddings_too(parent, tmp_path):
    config = config_for(parent, "train.lora.rank=2", "data.directions=de-fr")
    for init_from in parent, None:
        with Trainer(config, tmp_path, init_from=init_from) as trainer:
            assert "embeddings" in trainer.config.train.lora.parts
            assert trainer.state.weights["embedding"]["table"].keys() == {"a", "b"}


@pytest.mark.parametrize(
    ("overrides", "has_parent", "message"),
    [
        (["train.lora.rank=2"], False, "Give --init_from"),
        (["train.lora.alpha=2"], True, "without train.lora.rank"),
        (["train.lora={rank: 2, precision: int8}"], True, "in bfloat16, not int8"),
        (["train.lora={rank: 2, parts: []}"], True, "nothing to train"),
    ],
)
def test_refusals(parent, overrides, has_parent, message, tmp_path):
    with pytest.raises(UserError, match=message):
        config = gshard_moe.load_config("tiny", overrides)
        Trainer(config, tmp_path / "run", init_from=parent if has_parent else None)
    assert not Record.find(tmp_path / "run")


def test_plan_counts_it(parent):
    full, lora = (
        gshard_moe.plan(config_for(parent, *more), "h100:1") for more in ([], ["train.lora.rank=2"])
    )
    (file := parent.with_name("my.yaml")).write_text("data: {directions: es-en, train: cldr}")
    assert gshard_moe.load_run_config(file, init_from=parent).data.vocab.size == 640
    count = lora["trained_parameters"]
    assert count == 2 * (6 * 4 * (32 + 32) + (2 + 2 * 8) * 2 * (32 + 64))
    assert lora["parameters"] == full["parameters"] == full["trained_parameters"]
    sizes = lora["estimated_bytes"]
    assert (sizes["gradients"], sizes["optimizer"]) == (4 * count, 8 * count)
    assert lora["checkpoint_bytes"] == 12 * count
    frozen = sizes["weights"] - 4 * count
    assert frozen == pytest.approx(full["estimated_bytes"]["weights"] / 2, rel=0.02)
    assert lora["workdir_bytes"] == frozen + 3 * lora["checkpoint_bytes"]
    assert 2 / 3 < lora["flops_per_step"] / full["flops_per_step"] < 0.85
