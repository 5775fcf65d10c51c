"""Without the TPU compiler, JAX can still lower a step for a TPU, and a CPU mesh can split it."""

import re
from pathlib import Path

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from gshard_moe.config import load_config
from gshard_moe.config.loading import presets
from gshard_moe.data.batching.batches import FIELDS
from gshard_moe.kernels import choice
from gshard_moe.planning.plan import plan
from gshard_moe.planning.ranking import abstract_program
from gshard_moe.planning.topology import Topology
from gshard_moe.sharding import make_mesh
from gshard_moe.sharding.collectives import find_collectives
from gshard_moe.training.step import TrainStep
from tests import small

pytestmark = pytest.mark.eight_devices

TOPOLOGIES = {
    "v5e_64": "v5e:8x8",
    "nllb_moe_54b": "v5p:2x2x4",
    "gpt_300m": "v3:2x2",
    "gspmd/dense_1t": "v3:32x32",
    "mesh_tf/lm1b": "v3:16x16",
    "mesh_tf/wmt14_enfr": "v3:16x16",
    "paper/dense_96l": "v3:32x32",
    "paper/moe_128e_12l": "v3:8x8",
    "paper/moe_128e_36l": "v3:8x8",
    "paper/moe_512e_12l": "v3:16x16",
    "paper/moe_512e_36l": "v3:16x16",
    "paper/moe_2048e_12l": "v3:32x32",
    "paper/moe_2048e_36l": "v3:32x32",
}
# Annotations for the partitioner, which are gone before a chip sees the program.
ANNOTATIONS = {"Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape"}
SHRUNK = (
    "model={width: 16, hidden: 24, heads: 2, head_size: 8, decoder_layers: 4}",
    "data={row_length: 16, batch_rows: 64}",
    "train.microbatches=1",
)


def tpu_program(name, *overrides):
    config, topology = load_config(name, overrides), Topology.parse(TOPOLOGIES[name])
    summary = plan(config, TOPOLOGIES[name])
    assert summary["fits"]
    sizes = summary["mesh"]
    device = AbstractDevice(topology.chip.kind, 1, "tpu")
    kinds = (AxisType.Auto,) * len(sizes)
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), kinds, abstract_device=device)
    return TrainStep(config, abstract_program(config, sizes).vocab, mesh)


def custom_calls(program):
    batch = dict.fromkeys(FIELDS, program.batch_shape)
    with program._tracing():
        traced = jax.jit(program._update).trace(program.state_shapes, batch, 1, 0.1)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert f"num_partitions = {program.mesh.size} " in text
    return set(re.findall(r"custom_call @([\w.$]+)", text)) - ANNOTATIONS


def test_every_preset_that_names_a_tpu_is_listed():
    folder = Path(__file__).parents[2] / "configs"
    texts = {name: (folder / f"{name}.yaml").read_text() for name in presets()}
    for_tpus = {name for name, text in texts.items() if re.search(r"\bv\d[ep]?:\d", text)}
    assert for_tpus == TOPOLOGIES.keys()


@pytest.mark.parametrize("name", TOPOLOGIES)
@pytest.mark.slow
def test_a_preset_lowers_to_plain_xla_with_no_options(name):
    program = tpu_program(name)
    assert custom_calls(program) == set()
    with program._tracing():
        assert choice.compiler_options(program.config.model.dtype) == {}
        assert choice.exchange_chunks() == 1


@pytest.mark.slow
def test_dropless_routing_is_plain_xla_too():
    assert custom_calls(tpu_program("v5e_64", "model.routing.capacity_factor=null")) == set()


def test_fused_attention_is_a_kernel_that_one_must_ask_for():
    program = tpu_program("gpt_300m", "model.fused_attention=true")
    assert custom_calls(program) == {"tpu_custom_call"}


@pytest.mark.parametrize(
    ("name", "mesh", "sizes", "kinds"),
    [
        (
            "v5e_64",
            "expert=8",
            ["model={encoder_layers: 4, num_experts: 8, routing: {group_size: 64}}"],
            {"all-reduce", "all-to-all"},
        ),
        (
            "paper/dense_96l",
            "data=4,stage=2",
            ["model.encoder_layers=4", "sharding.pipeline_microbatches=2"],
            {"all-reduce", "collective-permute"},
        ),
        # Its Adafactor would also gather the factors, which at these sizes rival a layer.
        ("mesh_tf/lm1b", "data=4,model=2", ["train.optimizer.name=adamw"], {"all-reduce"}),
        ("gspmd/dense_1t", "data=4,model=2", [], {"all-reduce", "all-gather"}),
        ("gpt_300m", "data=8", [], {"all-reduce"}),
    ],
)
@pytest.mark.slow
def test_the_collectives_of_a_tpus_forms_on_a_cpu_mesh(monkeypatch, name, mesh, sizes, kinds):
    monkeypatch.setattr(choice, "target_platform", lambda: "tpu")
    program = TrainStep(load_config(name, [*SHRUNK, *sizes]), small.VOCAB, make_mesh(mesh))
    collectives = find_collectives(program.compile().as_text())
    assert {c.kind for c in collectives if c.largest >= 64} == kinds
    if "all-to-all" in kinds:  # two stacks, there and back, forward and backward, and none repeated
        assert sum(c.kind == "all-to-all" for c in collectives) == 8
