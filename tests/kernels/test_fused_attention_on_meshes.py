"""How cuDNN's attention is divided over a mesh, with XLA's in the place of the kernel itself."""

import jax
import pytest

from gshard_moe.kernels import choice
from tests import small
from tests.training.test_step import program, step

pytestmark = pytest.mark.eight_devices

MODEL = "model={width: 16, hidden: 24, encoder_layers: 2, decoder_layers: 2, moe_every: 1}"
BOTH = "sharding={layout: sequence, rules: {layer: [stage]}}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "mesh"),
    [
        ("sharding.layout=sequence", "sequence=2,expert=2,model=2"),
        (BOTH, "stage=2,sequence=2,expert=2"),
    ],
)
def test_each_device_attends_from_its_own_positions(monkeypatch, layout, mesh):
    (expected, _), _ = step(None, MODEL)
    attend, lengths = jax.nn.dot_product_attention, set()

    def stand_in(q, k, v, mask, implementation):
        lengths.add((q.shape[1], k.shape[1]))
        return attend(q, k, v, mask=mask)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(choice, "attention", lambda *_: "cudnn")
    (grads, _), _ = step(mesh, MODEL, layout, "model.fused_attention=true")
    small.assert_trees_close(grads, expected, 2e-6)
    length = program(None, MODEL).config.data.row_length
    assert lengths == {(length // 2, length)}
