import jax
import numpy as np
import pytest
from etils import epath

from gshard_moe.errors import UserError
from gshard_moe.runs.checkpoints import Checkpoints, CheckpointWriter


@pytest.fixture
def folder(tmp_path):
    """Five saves, of which the second is the best."""
    writer = CheckpointWriter(epath.Path(tmp_path), keep=2)
    for step, bleu in enumerate([1, 9, 5, None, 2], 1):
        scores = {"dev_bleu": bleu, "dev_loss": 1} if bleu else {}
        writer.save(step, "digest", scores, weights={"w": jax.numpy.full(3, step)})
    writer.close()
    return Checkpoints(epath.Path(tmp_path))


def test_keeps_the_latest_and_the_best(folder):
    assert [folder.select(s) for s in ("all", "best", "latest", "4")] == [[2, 4, 5], [2], [5], [4]]
    with pytest.raises(UserError, match="2, 4, 5"):
        folder.select("3")
    shapes = {"w": jax.numpy.zeros(3, int)}
    np.testing.assert_array_equal(folder.restore(2, "digest", weights=shapes)["weights"]["w"], 2)
    with pytest.raises(UserError, match="vocabulary"):
        folder.restore(2, "another digest", weights=shapes)
