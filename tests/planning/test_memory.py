"""The quick estimate is never more than 5% under what a compiler has needed."""

import pytest

from gshard_moe import load_config, plan
from gshard_moe.config.loading import presets

# A preset, a number of H100s, and the MiB on each that `plan --compile` gave with JAX 0.12.1.
H100 = [
    ("base", 1, 31545),
    ("big", 8, 34274),
    ("gpt_300m", 8, 8020),
    ("gspmd/dense_1t", 2048, 6809),
    ("mesh_tf/lm1b", 512, 4950),
    ("mesh_tf/wmt14_enfr", 512, 5245),
    ("mix32", 1, 619),
    ("mix32_dense", 1, 514),
    ("multi30k", 1, 169),
    ("multi30k_decoder", 1, 238),
    ("multi30k_lm", 1, 124),
    ("multi30k_many", 1, 129),
    ("nllb_moe_54b", 16, 58221),
    ("opus100", 1, 13248),
    ("paper/dense_96l", 2048, 3897),
    ("paper/moe_128e_12l", 128, 6413),
    ("paper/moe_128e_36l", 128, 11793),
    ("paper/moe_2048e_12l", 2048, 4093),
    ("paper/moe_2048e_36l", 2048, 9788),
    ("paper/moe_512e_12l", 512, 4005),
    ("paper/moe_512e_36l", 512, 9532),
    ("quickstart", 1, 33),
    ("qwen3_30b_a3b", 1, 70258),
    ("tatoeba", 1, 152),
    ("ted_multi", 1, 31555),
    ("ted_multi", 8, 4434),
    ("tiny", 1, 22),
    ("tiny_lm", 1, 43),
    ("v5e_64", 64, 4798),
]
# As above, for TPUs, in GiB.
TPU = [
    ("paper/moe_128e_36l", "v3:8x8", 11.2),
    ("paper/moe_512e_36l", "v3:16x16", 11.4),
    ("paper/moe_2048e_36l", "v3:32x32", 11.8),
    ("paper/dense_96l", "v3:32x32", 4.3),
    ("mesh_tf/wmt14_enfr", "v3:16x16", 5.1),
    ("mesh_tf/lm1b", "v3:16x16", 4.8),
    ("gspmd/dense_1t", "v3:32x32", 6.5),
    ("gpt_300m", "v3:2x2", 7.5),
]


def test_every_preset_has_a_figure():
    assert {name for name, _, _ in H100} == set(presets())


@pytest.mark.parametrize(("name", "count", "compiled"), H100)
def test_on_h100s(name, count, compiled):
    estimate = plan(load_config(name), f"h100:{count}")["bytes_per_device"] / 2**20
    assert 0.95 * compiled <= estimate <= 1.25 * compiled + 40


@pytest.mark.parametrize(("remat", "compiled"), [(False, 9120), ("exchanges", 4065)])
def test_dropless_routing_on_eight_h100s(remat, compiled):
    overrides = [
        "model={width: 1024, hidden: 4096, heads: 16, decoder_layers: 4, num_experts: 16}",
        f"model={{dtype: bfloat16, architecture: gshard, activation: relu, remat: {remat}}}",
        "model.routing={group_size: 2048, capacity_factor: null}",
        "data={batch_rows: 512, row_length: 256}",
    ]
    estimate = plan(load_config("tiny_lm", overrides), "h100:8")["bytes_per_device"] / 2**20
    assert 0.95 * compiled <= estimate <= 1.1 * compiled


@pytest.mark.parametrize(("name", "topology", "compiled"), TPU)
def test_on_tpus(name, topology, compiled):
    as_compiled = ["model={dtype: float32, remat: true}"] * name.startswith("paper/")
    as_compiled += ["data.batch_rows=1024"] * ("128e" in name)
    estimate = plan(load_config(name, as_compiled), topology)["bytes_per_device"] / 2**30
    assert 0.95 * compiled <= estimate <= 1.12 * compiled


@pytest.mark.parametrize(("rows", "warns"), [(256, False), (576, True)])
def test_a_step_that_needs_more_of_a_gpu_than_jax_takes_gets_a_warning(rows, warns):
    summary = plan(load_config("ted_multi", [f"data.batch_rows={rows}"]), "h100:1")
    assert summary["fits"]
    assert any("XLA_CLIENT_MEM_FRACTION" in x for x in summary["warnings"]) == warns
