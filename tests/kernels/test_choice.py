from types import SimpleNamespace

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from gshard_moe.config import load_config
from gshard_moe.errors import UserError
from gshard_moe.hardware import cpu
from gshard_moe.kernels import choice
from tests.parity import device_for

pytestmark = pytest.mark.eight_devices

H100, A100, TPU = ("NVIDIA H100", "gpu"), ("NVIDIA A100", "gpu"), ("TPU v5 lite", "tpu")
CPU = "cpu", "cpu"


def picks(device, *overrides, devices=1):
    kind, platform = device
    described = AbstractDevice(device_kind=kind, num_cores=None, platform=platform)
    config = load_config("multi30k", overrides)
    mesh = AbstractMesh((devices,), ("data",), (AxisType.Auto,), abstract_device=described)
    with jax.sharding.use_abstract_mesh(mesh):
        return choice.summary(choice.with_dtype(config.model), config.data.row_length, "muon")


@pytest.mark.parametrize(
    ("device", "dtype", "dispatch", "grouped"),
    [
        (H100, "bfloat16", "index", "hopper"),
        (A100, "bfloat16", "index", "triton"),
        (TPU, "bfloat16", "einsum", "reference"),
    ],
)
def test_what_an_accelerator_gets(device, dtype, dispatch, grouped):
    found = picks(device)
    assert (found["dtype"], found["dispatch"], found["grouped"]) == (dtype, dispatch, grouped)
    assert "native" not in found.values()


@pytest.mark.parametrize(("has_it", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_a_processor_gets_bfloat16_only_if_it_multiplies_it(monkeypatch, has_it, dtype):
    monkeypatch.setattr(cpu, "multiplies_bfloat16", lambda: has_it)
    assert picks(CPU)["dtype"] == dtype


def test_native_kernels_serve_one_cpu_device_unless_they_are_turned_off(monkeypatch):
    with device_for("native"):
        assert picks(CPU)["products"] == "native"
    assert "native" not in picks(CPU, devices=2).values()
    monkeypatch.setenv("GSHARD_MOE_NATIVE", "0")
    assert "native" not in picks(CPU).values()


def test_a_processor_fuses_small_experts_and_attends_with_a_bias_natively():
    with device_for("native"):
        assert picks(CPU)["mixture"] == "native"
        assert "mixture" not in picks(CPU, "model.expert_hidden=2048")
        assert "mixture" not in picks(CPU, "model.activation=gelu")
        assert picks(CPU, "model.architecture=t5")["attention"] == "native"
    assert picks(CPU, "model.architecture=t5", devices=2)["attention"] == "reference"


def test_the_config_overrules_the_choice():
    model = "model={dtype: float32, fused_attention: true, routing: {dispatch: index}}"
    found = picks(TPU, model, "data.row_length=128")
    assert (found["dtype"], found["attention"], found["dispatch"]) == ("float32", "flash", "index")


@pytest.fixture
def attach(monkeypatch):
    def attach(kind, capability):
        device = SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
        monkeypatch.setattr(jax, "devices", lambda: [device])
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        return kind, "gpu"

    return attach


@pytest.mark.parametrize(
    ("kind", "capability", "dtype", "attention"),
    [
        ("Tesla V100-SXM2", "7.0", "float32", "reference"),
        ("Quadro RTX 8000", "7.5", "float32", "reference"),
        ("NVIDIA RTX 2000 Ada Generation", "8.9", "bfloat16", "cudnn"),
        ("NVIDIA B200", "10.0", "bfloat16", "cudnn"),
    ],
)
def test_an_attached_gpu_gets_what_it_is_capable_of(attach, kind, capability, dtype, attention):
    gpu = attach(kind, capability)
    assert picks(gpu)["dtype"] == dtype
    assert picks(gpu, "model.dtype=bfloat16")["attention"] == attention
    assert picks(H100)["dtype"] == "bfloat16"  # which `plan` describes


@pytest.mark.parametrize(
    ("kind", "capability", "grouped"),
    [
        ("NVIDIA H100", "9.0", "triton"),
        ("NVIDIA L4", "8.9", "triton"),
        ("NVIDIA GeForce RTX 2080", "7.5", "blocks"),
        ("AMD Instinct MI300X", "gfx942", "blocks"),
    ],
)
def test_the_grouped_product_in_float32(attach, kind, capability, grouped):
    assert picks(attach(kind, capability), "model.dtype=float32")["grouped"] == grouped


def test_blackwell_takes_heads_of_256_and_ada_does_not(attach):
    wide = "model={fused_attention: true, head_size: 256}"
    assert picks(("NVIDIA B200", "gpu"), wide)["attention"] == "cudnn"  # as `plan` describes it
    assert picks(attach("NVIDIA GB300", "10.3"), wide)["attention"] == "cudnn"
    with pytest.raises(UserError, match="up to 128"):
        picks(attach("NVIDIA L4", "8.9"), wide)


def test_cudnn_is_not_picked_for_rows_that_are_split(attach, monkeypatch):
    gpu = attach("NVIDIA H100", "9.0")
    monkeypatch.setattr(choice, "shard_count", {"length": 2}.get)
    assert picks(gpu, devices=2)["attention"] == "reference"


@pytest.mark.parametrize(
    ("device", "setting", "limit"),
    [
        (H100, "model.dtype=float32", "model.dtype: bfloat16"),
        (H100, "model.head_size=20", "head size of n x 8, up to 256"),
        (H100, "model.head_size=264", "up to 256"),
        (A100, "model.head_size=256", "up to 128"),
        (H100, "data.row_length=127", "row_length of n x 2"),
        (TPU, "data.row_length=64", "row_length of n x 128"),
        (TPU, "model.head_size=192", "or of n x 128"),
    ],
)
def test_training_refuses_fused_attention_past_its_limits(device, setting, limit):
    fused = "model={fused_attention: true, num_experts: 1, head_size: 64}", "data.row_length=128"
    assert picks(device, *fused)["attention"] in ("cudnn", "flash")
    with pytest.raises(UserError, match=limit):
        picks(device, *fused, setting)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_decoding_does_without_fused_attention_where_it_must(monkeypatch, platform):
    monkeypatch.setattr(choice, "target_platform", lambda: platform)
    assert choice.attention(jax.numpy.float32, 64, 16, fused=True) == "reference"
