"""Every layout gives the gradients of one device, with its own collectives and memory."""

import re
from pathlib import Path

import jax
import pytest
from etils import epath

import gshard_moe.layers
from gshard_moe.config import load_config
from gshard_moe.config.layouts import LAYOUTS, TENSORS
from gshard_moe.errors import UserError
from gshard_moe.runs.checkpoints import CheckpointWriter
from gshard_moe.sharding.placement import Placement, device_bytes
from gshard_moe.training.step import State
from tests import small
from tests.commands import metrics, settings
from tests.stored import call
from tests.training.test_step import program, step

pytestmark = pytest.mark.eight_devices

MODEL = (
    "model={width: 16, hidden: 24, encoder_layers: 2, decoder_layers: 2, moe_every: 1}",
    "model.shared_experts=1",
)
# The layout, the mesh, the percentage of the state on each device, and the collectives.
TABLE = [
    ("gshard", "expert=8", "41.2", "all-reduce, all-to-all"),
    ("data_parallel", "data=8", "100.0", "all-reduce"),
    ("fsdp", "data=8", "13.0", "all-reduce, all-gather"),
    ("mesh_tf", "data=4,model=2", "51.0", "all-reduce"),
    ("gspmd_2d", "data=4,model=2", "13.1", "all-reduce, all-gather"),
    ("sequence", "data=2,sequence=4", "100.0", "all-reduce, all-gather, all-to-all"),
    ("pipeline", "data=4,stage=2", "52.8", "all-reduce, collective-permute"),
    ("gspmd_2d", "expert=4,model=2", "13.1", "all-reduce, all-gather, all-to-all"),
    (
        "sequence",
        "sequence=2,expert=4",
        "49.6",
        "all-reduce, all-gather, all-to-all, collective-permute",
    ),
    ("pipeline", "stage=2,expert=2,model=2", "18.5", "all-reduce, all-to-all, collective-permute"),
]


def assert_as_on_one_device(mesh, *overrides, model=MODEL):
    (grads, metrics), collectives = step(mesh, *model, *overrides)
    expected, _ = step(None, *model)
    small.assert_trees_close(grads, expected[0], 2e-6)
    small.assert_trees_close(metrics, expected[1])
    return collectives


@pytest.mark.parametrize(("layout", "mesh", "share", "kinds"), TABLE)
@pytest.mark.slow
def test_gradients_collectives_and_memory(layout, mesh, share, kinds):
    choice = f"sharding.layout={layout}"
    collectives = assert_as_on_one_device(mesh, choice)
    whole, state = (program(m, *MODEL, choice).state_shapes for m in (None, mesh))
    shares = {
        f"{100 * device_bytes(a) / device_bytes(b):.1f}" for a, b in zip(state, whole, strict=True)
    }
    found = {collective.kind for collective in collectives if collective.largest >= 64}
    assert (shares, found) == ({share}, set(kinds.split(", ")))


# Between them: every switch, in a pipeline with a spare layer, and with and without a capacity.
@pytest.mark.parametrize(
    ("architecture", "layout", "mesh", "more"),
    [
        (
            "t5",
            "sequence",
            "sequence=2,expert=2,model=2",
            "model={activation: geglu, tie_output: false}",
        ),
        ("t5", "pipeline", "stage=2,expert=2,model=2", "model.remat=true"),
        ("m2m", "gspmd_2d", "data=2,expert=2,model=2", "model.activation=gelu"),
        (
            "marian",
            "pipeline",
            "stage=2,expert=2,model=2",
            "model={encoder_layers: 3, routing: {capacity_factor: null}}",
        ),
    ],
)
@pytest.mark.slow
def test_the_public_architectures(architecture, layout, mesh, more):
    model = (*MODEL, f"model.architecture={architecture}", more)
    assert_as_on_one_device(mesh, f"sharding.layout={layout}", model=model)


@pytest.mark.parametrize(
    ("layout", "mesh"),
    [("sequence", "sequence=2,expert=2,model=2"), ("pipeline", "stage=2,expert=2,model=2")],
)
@pytest.mark.slow
def test_rotary_positions_grouped_queries_and_sigmoid_gates(layout, mesh):
    block = "model={positions: rotary, heads: 4, kv_heads: 2, qk_norm: true}"
    model = (*MODEL, block, "model.routing={score: sigmoid, normalize: none}")
    assert_as_on_one_device(mesh, f"sharding.layout={layout}", model=model)


def test_the_table_has_every_layout_and_three_nested_ones():
    assert {row[0] for row in TABLE} == LAYOUTS.keys() and len(TABLE) >= len(LAYOUTS) + 3


@pytest.mark.slow
def test_own_rules_for_each_part_without_a_capacity():
    rules = (
        "sharding.encoder={weight_embed: [data, expert], mlp: null, heads: null}",
        "sharding.decoder={layer: stage}",
        "sharding.embeddings={vocab: [stage, data], batch: expert, group: expert}",
    )
    model = (*MODEL, "model.routing.capacity_factor=null")
    assert_as_on_one_device("data=2,stage=2,expert=2", *rules, model=model)
    weights = program("data=2,stage=2,expert=2", *MODEL, *rules).state_shapes.weights
    encoder, decoder = (
        weights[part]["repeats"][0]["blocks"][0]["attention"]["wq"]
        for part in ("encoder", "decoder")
    )
    found = [
        w.sharding.shard_shape(w.shape) for w in (encoder, decoder, weights["embedding"]["table"])
    ]
    assert found == [(2, 4, 16), (1, 16, 16), (32, 16)]


@pytest.mark.slow
def test_axes_that_divide_neither_the_vocabulary_nor_the_layers():
    overrides = "sharding.layout=pipeline", "sharding.rules.vocab=stage", "model.remat=true"
    assert_as_on_one_device("stage=3", *overrides)
    assert "do not divide" in next(program("stage=3", *MODEL, *overrides).warnings())


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("gshard", {"expert": 8}),
        ("fsdp", {"data": 8}),
        ("mesh_tf", {"data": 4, "model": 2}),
        ("gspmd_2d", {"expert": 4, "model": 2}),
        ("sequence", {"data": 4, "sequence": 2}),
        ("pipeline", {"data": 4, "stage": 2}),
    ],
)
def test_default_meshes(layout, expected):
    config = small.config(*MODEL, f"sharding.layout={layout}")
    mesh = Placement.on_devices(config.model, config.sharding, None).mesh
    assert {axis: size for axis, size in mesh.shape.items() if size > 1} == expected


def test_an_idle_mesh_axis_or_rule_gets_a_warning(caplog):
    config = small.config()
    Placement.on_devices(config.model, config.sharding, "data=4,stage=2")
    assert "uses the mesh axis 'stage'" in caplog.text and "do nothing" not in caplog.text
    Placement.on_devices(config.model, config.sharding.updated(layout="pipeline"), None)
    assert "do nothing, as the mesh has stage=1" in caplog.text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rules.mlp=data", r"feed-forward layer's activations.*'batch' and 'mlp'.*axis 'data'"),
        ("decoder.weight_embed=model", r"attention's weights \(decoder\).*axis 'model'"),
        ("embeddings.weight_embed=model", r"the embedding table.*axis 'model'"),
        ("rules.head=model", "no logical axis 'head'. Did you mean 'heads'"),
        ("rules.heads=modle", "no mesh axis 'modle'. Did you mean 'model'"),
        ("layout=fdsp", "Did you mean 'fsdp'"),
    ],
)
def test_an_illegal_rule_names_the_tensor_and_the_axis(override, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", [f"sharding.{override}"])


def test_rules_are_checked_against_every_weight():
    checked = [set(axes) for tensors in TENSORS.values() for axes in tensors.values()]
    axes = program(None, *MODEL, "model.activation=swiglu").optimizer.axes
    for names in jax.tree.leaves(axes, lambda x: isinstance(x, tuple)):
        assert any(set(names) - {None} <= known for known in checked), names


def test_no_layer_names_a_layout_or_a_mesh_axis():
    names = "|".join([*LAYOUTS, "data", "model", "sequence", "stage"])
    package = Path(gshard_moe.layers.__file__).parents[1]
    files = [
        path for part in ("layers", "routing", "models") for path in package.glob(f"{part}/**/*.py")
    ]
    assert len(files) > 20
    assert not [path for path in files if re.search(f"[\"']({names})[\"']", path.read_text())]


@pytest.mark.slow
def test_a_checkpoint_moves_through_every_layout(tmp_path):
    state = program(None, *MODEL).initial_state()
    state = state._replace(
        optimizer=jax.tree.map(lambda w: {"mu": w + 1, "nu": w * w}, state.weights)
    )
    expected, writer = jax.device_get(state), CheckpointWriter(epath.Path(tmp_path), 1)
    for number, (layout, mesh, *_) in enumerate(TABLE, 1):
        writer.save(number, "", **state._asdict())
        writer.wait()
        shapes = program(mesh, *MODEL, f"sharding.layout={layout}").state_shapes
        state = State(**writer.restore(number, "", **shapes._asdict()))
        assert jax.tree.all(jax.tree.map(lambda a, b: a.sharding == b.sharding, state, shapes))
    small.assert_trees_close(state, expected, 0)


@pytest.mark.slow
def test_a_run_resumes_and_translates_in_another_layout(run_copy):
    overrides = settings("sharding={layout: sequence, rules: {layer: stage}}")
    call(
        "train",
        f"--workdir={run_copy}",
        "--mesh=stage=2,sequence=2,expert=2",
        "--steps=602",
        *overrides,
    )
    *_, before, after = metrics(run_copy)
    for name in "loss", "dev_bleu":
        assert after[name] == pytest.approx(before[name], rel=0.1)
