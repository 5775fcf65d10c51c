import jax
import pytest

from gshard_moe.hardware import gpu_options as module
from gshard_moe.hardware.gpu_options import gpu_options
from gshard_moe.sharding import make_mesh

pytestmark = pytest.mark.eight_devices

TRITON, SCHEDULER = "xla_gpu_enable_triton_gemm", "xla_gpu_enable_latency_hiding_scheduler"


@pytest.fixture(autouse=True)
def _no_flags(monkeypatch):
    jax.devices()  # XLA reads the variable once, and must not see the values of these tests
    monkeypatch.delenv("XLA_FLAGS", raising=False)


def on_a_mesh():
    with jax.sharding.use_abstract_mesh(make_mesh("expert=8").abstract_mesh):
        return gpu_options()


def test_only_a_mesh_gets_the_options_for_collectives():
    assert on_a_mesh()[SCHEDULER] is True and on_a_mesh()[TRITON] is False
    assert SCHEDULER not in gpu_options() and TRITON in gpu_options()


@pytest.mark.parametrize("flags", [f"--{TRITON}", f"--xla_dump_to=a --{TRITON}=true"])
def test_the_users_flags_win(monkeypatch, flags):
    ours = on_a_mesh()
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert ours.keys() - on_a_mesh().keys() == {TRITON}


def test_flags_in_a_file_win_too(monkeypatch, tmp_path):
    (tmp_path / "flags").write_text(f"--{TRITON}=true\n")
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags"))
    assert TRITON not in gpu_options()


def test_an_option_that_this_xla_lacks_is_left_out(monkeypatch):
    ours = on_a_mesh()
    monkeypatch.setitem(module._ALWAYS, "xla_gpu_of_another_release", True)
    assert on_a_mesh() == ours


def test_determinism_is_asked_for_only_when_it_is_wanted():
    added = gpu_options(deterministic=True).items() - gpu_options().items()
    assert added >= {("xla_gpu_deterministic_ops", True), ("xla_gpu_autotune_level", 0)}
