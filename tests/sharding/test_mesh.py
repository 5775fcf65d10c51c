import dataclasses

import jax
import pytest

from gshard_moe.config import load_config
from gshard_moe.errors import UserError
from gshard_moe.sharding import make_mesh
from gshard_moe.sharding.mesh import format_mesh
from gshard_moe.sharding.placement import Placement

pytestmark = pytest.mark.eight_devices


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    slice_index: int
    coords: tuple[int, int, int]
    platform = "tpu"
    device_kind = "TPU v5 lite"
    core_on_chip = process_index = 0


def test_only_data_crosses_between_slices():
    chips = [Chip(i, i % 2, (i // 2 % 2, i // 4, 0)) for i in range(8)]
    mesh = make_mesh(num_experts=8, devices=chips)
    assert [{chip.slice_index for chip in part.flat} for part in mesh.devices] == [{0}, {1}]
    with pytest.raises(UserError, match=r"2 slices.*data=2,expert=4 fits"):
        make_mesh("expert=8", num_experts=8, devices=chips)


@dataclasses.dataclass(frozen=True)
class Gpu:
    id: int
    process_index: int
    partition_index: int
    platform = "gpu"
    device_kind = "NVIDIA H100"


@pytest.mark.parametrize(
    ("layout", "hidden", "host_gpus", "mesh", "hosts_spanned"),
    [
        ("mesh_tf", 4096, 4, "data=16,model=4", 1),
        ("mesh_tf", 4096, 64, "data=8,model=8", 1),
        ("mesh_tf", 4096, 1, "data=8,model=8", 8),  # there is no fast link to stay on
        ("mesh_tf", 16384, 4, "data=8,model=8", 2),
        ("sequence", 16384, 4, "data=16,sequence=4", 1),
    ],
)
def test_activations_stay_within_a_host(
    monkeypatch, layout, hidden, host_gpus, mesh, hosts_spanned
):
    gpus = [Gpu(i, i, i // host_gpus) for i in range(64)]  # a process for each, as under Slurm
    monkeypatch.setattr(jax, "devices", lambda: gpus)
    config = load_config("gpt_300m", [f"sharding.layout={layout}", f"model.hidden={hidden}"])
    found = Placement.on_devices(config.model, config.sharding, None).mesh
    assert format_mesh(found.shape) == mesh
    spans = {len({gpu.partition_index for gpu in group.flat}) for group in found.devices}
    assert spans == {hosts_spanned}
