import json
import os
import re

import pytest

from gshard_moe.hardware.chips import CHIPS
from gshard_moe.planning import gpu_devices
from gshard_moe.planning.gpu_devices import missing_compiler
from tests.commands import command, settings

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
@pytest.mark.parametrize("chip", ["l4", "b200"])
def test_the_step_compiles_for_the_other_architectures(chip):
    flags = "--config=tiny_lm", f"--topology={chip}:1", "--compile", "--json"
    done = command("plan", *flags, *settings("model={decoder_layers: 1, num_experts: 1}"))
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
