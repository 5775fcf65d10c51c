import dataclasses

import pytest

from gshard_moe.errors import UserError
from gshard_moe.sharding import make_mesh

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
