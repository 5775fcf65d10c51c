import json

import pytest

from gshard_moe.config import load_config
from gshard_moe.planning.plan import plan
from gshard_moe.planning.ranking import ranking
from gshard_moe.planning.topology import Topology
from gshard_moe.sharding.mesh import format_mesh
from tests.commands import command, settings
from tests.stored import call

pytestmark = pytest.mark.eight_devices


def planned(name, topology, *overrides):
    return plan(load_config(name, overrides), topology)


@pytest.mark.parametrize(
    ("name", "topology", "billions", "tokens"),
    [
        ("2048e_36l", "v3:32x32", 619.4, 2**22),
        ("2048e_12l", "v3:32x32", 206.5, 2**22),
        ("512e_36l", "v3:16x16", 155.5, 2**20),
        ("512e_12l", "v3:16x16", 51.9, 2**20),
        ("128e_36l", "v3:8x8", 39.5, 2**20),
        ("128e_12l", "v3:8x8", 13.2, 2**20),
    ],
)
def test_paper_presets_have_the_papers_sizes(name, topology, billions, tokens):
    summary = planned(f"paper/moe_{name}", topology)
    assert summary["parameters"] == pytest.approx(billions * 1e9, rel=0.01)
    assert summary["devices"] == summary["mesh"]["expert"] == int(name.partition("e")[0])
    assert (summary["tokens_per_step"], summary["padding_rows"]) == (tokens, 0)
    assert summary["fits"]


def test_experts_add_no_work_but_the_routers():
    few, many = (planned("tiny", "h100:8", f"model.num_experts={n}") for n in (2, 64))
    assert few["active_parameters"] == few["parameters"]
    assert many["active_parameters"] == few["parameters"] + 2 * 32 * 62
    assert many["flops_per_step"] == few["flops_per_step"]


def test_advice_makes_it_fit():
    change = "train.optimizer.name=adamw"
    summary = planned("paper/moe_2048e_36l", "v3:32x32", change)
    assert not summary["fits"]
    assert any(
        line.startswith("--set train.optimizer.name=adafactor") for line in summary["advice"]
    )


def test_the_smallest_slices_fit_and_half_of_them_do_not(capsys):
    call("plan", "--config=nllb_moe_54b")
    shown = capsys.readouterr().out.splitlines()[-1]
    for fitting, smaller in ("h100:16", "h100:8"), ("v5p:2x2x4", "v5p:2x2x2"):
        summary = planned("nllb_moe_54b", fitting)
        assert fitting in shown and summary["fits"]
        assert not planned("nllb_moe_54b", smaller)["fits"]
    assert summary["parameters"] == pytest.approx(54.5e9, rel=0.002)


def test_frozen_weights_need_no_gradients_and_no_moments():
    whole, frozen = (planned("tiny", "h100:1", f"train.freeze=[{p}]") for p in ("", "embeddings"))
    table = whole["weights"]["embedding.table"]["bytes_per_device"]
    saved = {k: size - frozen["estimated_bytes"][k] for k, size in whole["estimated_bytes"].items()}
    same = dict.fromkeys(["weights", "activations", "scratch"], 0)
    assert saved == same | {"optimizer": 2 * table, "gradients": table}


def test_the_table_calls_its_time_an_estimate(capsys):
    call("plan", "--config=v5e_64", "--topology=v5e:8x8", "--rank")
    shown = capsys.readouterr().out
    assert "64/expert x 1024 x 8192" in shown and "choices, by estimates" in shown
    assert "step time at peak rates, estimated" in shown and "It fits" in shown


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--topology=v7:2x2", "Unknown chip"),
        ("--topology=v4:2x2", "v4:4x4x4"),
        ("--mesh=data=3", "expert=4 fits"),
    ],
)
def test_mistakes(refusal, flag, words):
    assert words in refusal("plan", "--config=tiny", flag)


@pytest.mark.tpu
@pytest.mark.parametrize("dispatch", ["einsum", "index"])
def test_the_step_compiles_for_a_tpu(dispatch):
    flags = [
        "--topology=v5e:2x2",
        f"--set=model.routing.dispatch={dispatch}",
        "--compile",
        "--json",
    ]
    summary = json.loads(command("plan", "--config=tiny", *flags).stdout)
    assert summary["fits"] and summary["collectives"]["all-to-all"] == 8
    assert summary["largest_all_gather"] < 32 * 64


@pytest.mark.tpu
def test_dropless_routing_and_fused_attention_compile_for_a_tpu():
    overrides = settings(
        "model={width: 128, hidden: 128, fused_attention: true, encoder_layers: 1}",
        "model.routing.capacity_factor=null",
        "data.row_length=128",
    )
    done = command("plan", "--config=tiny", "--topology=v5e:2x2", "--compile", "--json", *overrides)
    summary = json.loads(done.stdout)
    assert summary["collectives"]["all-to-all"] >= 4 and summary["largest_all_gather"] < 128 * 128


@pytest.mark.parametrize(
    ("name", "topology", "billions", "mesh"),
    [
        ("paper/dense_96l", "v3:32x32", 2.3, "data=256,stage=8"),
        ("mesh_tf/wmt14_enfr", "v3:16x16", 5.3, "data=32,model=16"),
        ("mesh_tf/lm1b", "v3:16x16", 4.9, "data=32,model=16"),
        ("gspmd/dense_1t", "v3:32x32", 1005, "data=64,model=32"),
        ("gpt_300m", "v3:2x2", 0.335, "data=8"),
    ],
)
def test_presets_of_the_other_layouts(name, topology, billions, mesh):
    summary = planned(name, topology)
    assert summary["parameters"] == pytest.approx(billions * 1e9, rel=0.02)
    assert format_mesh(summary["mesh"]) == mesh and summary["fits"]
    assert not summary["warnings"]


def test_each_weight_shows_its_sharding():
    summary = planned("tiny", "h100:8", "sharding.layout=gspmd_2d")
    wi = summary["weights"]["decoder.repeats.0.blocks.1.feed_forward.wi"]
    assert wi == {
        "shape": [1, 8, 32, 64],
        "mesh_axes": [[], ["expert"], [], ["model"]],
        "bytes_per_device": 8 * 32 * 64 * 4 // 8,
    }
    sizes = (weight["bytes_per_device"] for weight in summary["weights"].values())
    assert sum(sizes) == summary["estimated_bytes"]["weights"]


def test_the_ranking_puts_what_fits_first_and_agrees_with_a_plan():
    config, topology = load_config("gpt_300m", ["model.decoder_layers=96"]), "v5e:2x4"
    found = ranking(config, Topology.parse(topology))
    fitting = [entry for entry in found if entry["fits"]]
    assert found[: len(fitting)] == sorted(fitting, key=lambda entry: entry["seconds"])
    assert {"fsdp", "pipeline", "gspmd_2d"} <= {entry["layout"] for entry in fitting}
    assert [entry["fits"] for entry in found if entry["layout"] == "data_parallel"] == [False]
    assert any(entry["mesh"].get("stage") == entry["mesh"]["model"] == 2 for entry in found)
    best = config.updated(sharding={"layout": found[0]["layout"]})
    summary = plan(best, topology, format_mesh(found[0]["mesh"]))
    assert summary["bytes_per_device"] == found[0]["bytes_per_device"]
