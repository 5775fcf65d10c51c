import json

import pytest

from gshard_moe import check
from gshard_moe.config import load_config
from gshard_moe.hardware.chips import peak_flops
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
    verdict, *lines = capsys.readouterr().out.splitlines()
    assert verdict.startswith("It does not fit") and verdict.endswith("has 16.00 GiB.")
    [shown] = (line for line in lines if line.startswith("The smallest slices"))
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
        ("--topology=v9:2x2", "Unknown chip"),
        ("--network_gbps=0", "must be above 0"),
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


def test_the_plan_opens_with_its_verdict_hours_and_checkpoint(capsys):
    call("plan", "--config=paper/moe_2048e_36l", "--topology=v3:32x32")
    verdict, run, *_ = capsys.readouterr().out.splitlines()
    assert verdict.startswith("It fits: a device needs 11.")
    # At the manual's 2.03 steps a second, and with 619.4B weights of 4 bytes.
    assert run.startswith(
        "At peak rates, 250,000 steps take 34.2 hours. A checkpoint holds 2.26 TiB"
    )


def test_the_disk_that_a_host_needs_is_near_what_the_cache_takes(corpora, tmp_path, monkeypatch):
    monkeypatch.setenv("GSHARD_MOE_CACHE", str(tmp_path))
    text = f"data.train={corpora}/multi30k/train.{{lang}}.gz", "data.directions=xx-en"
    needed = planned("multi30k", "h100:1", *text)["cache_bytes"]
    check(load_config("multi30k", text))
    used = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert 0.7 < needed / used < 1.5


@pytest.mark.parametrize(
    ("change", "size"),
    [("data.prepared=gs://a/b", 0), ("data.train=tfds:opus", None), ("data.train=no.{lang}", None)],
)
def test_a_corpus_that_needs_no_disk_or_cannot_be_seen(change, size):
    assert planned("tiny", "h100:1", change)["cache_bytes"] == size


def test_a_checkpoint_holds_the_weights_and_both_moments_on_any_mesh():
    for topology in "h100:1", "h100:8":
        summary = planned("tiny", topology, "train.optimizer.name=adamw")
        assert summary["checkpoint_bytes"] == pytest.approx(12 * summary["parameters"], abs=16)


def seconds(name, topology, mesh=None, gbps=400):
    return plan(load_config(name), topology, mesh, network_gbps=gbps)["estimated_seconds"]


def test_tokens_reach_experts_on_other_hosts_through_the_network(capsys):
    flags = "--config=paper/moe_2048e_36l", "--topology=h100:2048", "--json"
    for flag, rate in ([], 50e9), (["--network_gbps=100"], 12.5e9):
        call("plan", *flags, *flag)
        summary = json.loads(capsys.readouterr().out)
        leaving = summary["all_to_all_bytes_per_device"] * 2040 / 2047
        assert summary["estimated_seconds"]["all-to-all"] == pytest.approx(leaving / rate)


def test_what_stays_within_a_host_goes_over_nvlink():
    summary = plan(load_config("v5e_64"), "h100:64", "data=8,expert=8", network_gbps=1)
    sent = summary["all_to_all_bytes_per_device"]
    assert summary["estimated_seconds"]["all-to-all"] == pytest.approx(sent / 450e9)
    for topology in "h100:8", "v5e:8x8":
        assert seconds("v5e_64", topology, gbps=1) == seconds("v5e_64", topology)


def test_the_gpus_of_a_host_share_the_sum_of_gradients_over_their_links():
    config = load_config("gpt_300m", ["sharding.layout=data_parallel"])
    summary = plan(config, "h100:16", network_gbps=8)
    # Each of 8 links carries an eighth of the gradients; the estimate rounds 15/16 up to 1.
    each = 4 * summary["parameters"] / 8 * 16 / 15
    assert summary["estimated_seconds"]["all-reduce"] == pytest.approx(each / 1e9)


def test_a_pipeline_across_hosts_waits_for_the_network():
    def handing_on(mesh, gbps):
        return seconds("paper/dense_96l", "h100:16", mesh, gbps)["collective-permute"]

    assert handing_on("data=2,stage=8", 36) == handing_on("data=2,stage=8", 3600)
    across = "stage=8,model=2"  # 3600 gigabits are NVLink's 450 gigabytes
    assert handing_on(across, 36) == pytest.approx(100 * handing_on(across, 3600))


@pytest.mark.parametrize(
    ("name", "topology", "default", "other"),
    [
        ("gpt_300m", "h100:256", "data=32,model=8", "data=16,model=16"),
        ("mesh_tf/lm1b", "h100:512", "data=32,model=16", "data=64,model=8"),
        ("v5e_64", "h100:64", "expert=64", "data=8,expert=8"),
    ],
)
def test_the_default_mesh_leaves_a_host_only_where_that_is_faster(name, topology, default, other):
    changes = ["sharding.layout=mesh_tf", "data.batch_rows=1024"] * (name == "gpt_300m")
    chosen, rival = (plan(load_config(name, changes), topology, mesh) for mesh in (None, other))
    assert format_mesh(chosen["mesh"]) == default
    assert chosen["estimated_hours"] < rival["estimated_hours"]


def test_the_ranking_keeps_experts_within_a_host_only_if_the_network_is_slow():
    config = load_config("ted_multi", ["data.batch_rows=2048"])

    def best(gbps):
        return plan(config, "h100:16", rank=True, network_gbps=gbps)["ranking"][0]["mesh"]

    assert best(3600)["expert"] == 16 and best(100)["expert"] <= 8


@pytest.mark.parametrize(
    ("topology", "devices", "gib", "teraflops"),
    [
        ("l4:2", 2, 22.0, 121),
        ("a100-40gb:2", 2, 39.4, 312),
        ("h200:2", 2, 139.8, 989),
        ("b200:2", 2, 178.4, 2250),
        ("v7:2x2x1", 8, 96, 2307 / 2),
    ],
)
def test_other_chips(topology, devices, gib, teraflops):
    summary = planned("gpt_300m", topology)
    assert summary["devices"] == devices
    assert summary["device_memory"] / 2**30 == pytest.approx(gib, abs=0.05)
    assert peak_flops(Topology.parse(topology).chip.kind) == teraflops * 1e12


def test_tpus_are_known_by_both_of_their_names():
    kinds = "TPU v5e", "TPU v5 lite", "TPU v5p", "TPU v5", "TPU v6e", "TPU v6 lite", "TPU7", "TPU7x"
    teraflops = [peak_flops(kind) / 1e12 for kind in kinds]
    assert teraflops == [197, 197, 459, 459, 918, 918, 1153.5, 1153.5]
