import functools
import json
import os
import re

import jax
import pytest

from gshard_moe.config import load_config
from gshard_moe.hardware.chips import CHIPS
from gshard_moe.kernels.formula import Weights
from gshard_moe.kernels.grouped import grouped_experts
from gshard_moe.models import VocabSizes
from gshard_moe.planning import gpu_devices
from gshard_moe.planning.compiler import overlapped_all_to_alls
from gshard_moe.planning.gpu_devices import missing_compiler
from gshard_moe.planning.topology import Topology
from gshard_moe.sharding import make_mesh
from gshard_moe.sharding.collectives import count_collectives
from gshard_moe.training.step import TrainStep
from tests.commands import command, settings
from tests.planning.programs import product_flops, without_open_loops

needs_compiler = pytest.mark.skipif(bool(missing_compiler()), reason=missing_compiler() or "")
# One MoE layer, with enough slots for chunks.
SMALL = settings(
    "model={width: 128, hidden: 256, decoder_layers: 1, moe_every: 1, dtype: bfloat16}",
    "model={remat: exchanges, architecture: gshard, activation: relu}",
    "data.batch_rows=256",
)


@needs_compiler
@pytest.mark.parametrize("topology", ["h100:8", "a100:4"])
@pytest.mark.slow
def test_every_all_to_all_overlaps_a_product(topology):
    flags = "--config=tiny_lm", f"--topology={topology}", "--compile", "--json"
    summary = json.loads(command("plan", *flags, *SMALL).stdout)
    # Two chunks, there and back, forward and backward.
    assert summary["overlapped_all_to_alls"] == summary["collectives"]["all-to-all"] == 8
    assert summary["fits"] and summary["largest_all_gather"] < 128 * 128


def described(topology, mesh=None):
    return make_mesh(mesh, devices=gpu_devices.gpu_devices(Topology.parse(topology)))


@functools.cache
def on_eight_h100s(remat, capacity_factor):
    """A step whose FLOPs are mostly the experts', without the rounds that an even load skips."""
    overrides = [
        "model={width: 128, hidden: 2048, decoder_layers: 1, num_experts: 16, dtype: bfloat16}",
        f"model={{remat: {remat}, architecture: gshard, activation: relu}}",
        f"model.routing.capacity_factor={capacity_factor}",
        "data.batch_rows=2048",
    ]
    mesh = described("h100:8", "expert=8")
    step = TrainStep(load_config("tiny_lm", overrides), VocabSizes(640), mesh)
    return without_open_loops(step.compile().as_text())


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("remat", [False, "exchanges"])
def test_dropless_training_multiplies_as_much_as_with_a_capacity(remat):
    """At the load that fills the first round, and so leaves its kernels no tile to skip."""
    dropless, capacity = (product_flops(on_eight_h100s(remat, x)) for x in ("null", 1.25))
    slots = 1.25 * 2 * 2048 * 32 / 8
    products = 7 if remat else 6
    assert 0.85 * capacity < products * 2 * slots * 128 * 2048 < capacity
    assert capacity <= dropless <= 1.1 * capacity


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("remat", [False, "exchanges"])
def test_every_all_to_all_of_the_first_dropless_round_overlaps_a_product(remat):
    program = on_eight_h100s(remat, "null")
    assert overlapped_all_to_alls(program) == count_collectives(program).get("all-to-all") == 8


@needs_compiler
@pytest.mark.slow
def test_cublas_applies_the_relu_as_it_writes():
    program = on_eight_h100s(False, 1.25)
    assert program.count('"epilogue":"RELU"') == 4  # two chunks, and the local slots in halves


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "dtype", "precision", "instructions"),
    [
        ("a100", "bfloat16", None, {"mma.sync"}),
        ("b200", "bfloat16", None, {"tcgen05.mma"}),
        ("l4", "float32", None, {"mma.sync"}),
        ("h100", "float32", "highest", {"fma.rn.f32"}),  # as in evaluation
    ],
)
def test_triton_takes_tensor_cores_unless_they_would_round(
    chip, dtype, precision, instructions, tmp_path
):
    mesh = described(f"{chip}:1")

    def array(*shape, dtype=dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    inputs = Weights(array(2, 256, 256), array(2, 256, 256)), array(512, 256), array(2, dtype="i4")
    with (
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        jax.default_matmul_precision(precision),
    ):
        lowered = jax.jit(grouped_experts).lower(*inputs)
    lowered.compile({"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "^ptx$"})
    assembly = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    assert set(re.findall(r"\w*mma\.\w+|tcgen05\.mma|fma\.rn\.f32", assembly)) == instructions


@needs_compiler
@pytest.mark.slow
def test_the_grouped_kernels_compile_for_an_h100(tmp_path):
    flags = "--config=tiny_lm", "--topology=h100:8", "--compile", "--json"
    dropless = settings("model.routing.capacity_factor=null")
    dump = {"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=jit__update"}
    fresh = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = command("plan", *flags, *SMALL, *dropless, env=os.environ | dump | fresh)
    assert json.loads(done.stdout)["fits"]
    (program,) = tmp_path.glob("*after_optimizations.txt")
    assert 'custom_call_target="mosaic_gpu' in program.read_text()


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(("preset", "count"), [("nllb_moe_54b", 16), ("qwen3_30b_a3b", 1)])
def test_a_public_model_fits_the_h100s_that_its_preset_names(preset, count):
    done = command("plan", f"--config={preset}", f"--topology=h100:{count}", "--compile", "--json")
    summary = json.loads(done.stdout)
    assert summary["fits"] and bool(summary["collectives"].get("all-to-all")) == (count > 1)
    assert sum(summary["estimated_bytes"].values()) >= 0.95 * summary["bytes_per_device"]


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("chip", ["a100", "l4", "b200"])
def test_a_dropless_step_compiles_for_the_other_architectures(chip):
    flags = "--config=tiny_lm", f"--topology={chip}:1", "--compile", "--json"
    model = "model={width: 128, hidden: 256, decoder_layers: 1, routing: {capacity_factor: null}}"
    done = command("plan", *flags, *settings(model))
    summary = json.loads(done.stdout)
    assert summary["fits"] and summary["bytes_per_device"] > summary["checkpoint_bytes"]


def test_every_gpu_is_described_to_the_compiler():
    assert gpu_devices._GPUS.keys() == {name for name, x in CHIPS.items() if not x.dimensions}


def test_a_missing_compiler_is_named(refusal, monkeypatch):
    monkeypatch.setattr(gpu_devices.pkgutil, "iter_modules", lambda _: [])
    assert "[cuda]" in refusal("plan", "--config=tiny", "--topology=h100:8", "--compile")


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_deterministic_step_has_no_atomic_additions(deterministic, tmp_path):
    flags = (
        "--config=tiny_lm",
        "--topology=h100:1",
        "--compile",
        f"--set=train.deterministic={deterministic}",
    )
    dump = {"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=jit__update"}
    command(
        "plan", *flags, *SMALL, env=os.environ | dump | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    )
    (program,) = tmp_path.glob("*after_optimizations.txt")
    scatters = [
        line
        for line in program.read_text().splitlines()
        if re.search(r"= b?f\d+\S* scatter\(", line)
    ]
    assert any("unique_indices=true" not in line for line in scatters) != deterministic
