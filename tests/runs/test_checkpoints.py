import os

import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from gshard_moe.errors import RunError, UserError
from gshard_moe.runs import arrays
from gshard_moe.runs.checkpoints import CheckpointWriter

NOISE = np.random.default_rng(0).integers(2**30, size=5000, dtype=np.int32)
SHAPES = {"weights": {"w": jnp.asarray(NOISE)}}


@pytest.fixture
def folder(tmp_path, storage):
    """Five saves, of which the second is the best."""
    writer = CheckpointWriter(epath.Path(tmp_path), keep=2)
    for step, bleu in enumerate([1, 9, 5, None, 2], 1):
        writer.save(step, "digest", weights={"w": jnp.asarray(NOISE + step)})
        if bleu:
            writer.add_scores(step, {"dev_bleu": bleu, "dev_loss": 1, "measured": {}})
    writer.wait()
    return writer


def test_keeps_the_latest_and_the_best(folder):
    assert [folder.select(s) for s in ("all", "best", "latest", "4")] == [[2, 4, 5], [2], [5], [4]]
    with pytest.raises(UserError, match="2, 4, 5"):
        folder.select("3")
    np.testing.assert_array_equal(folder.restore(2, "digest", **SHAPES)["weights"]["w"], NOISE + 2)
    with pytest.raises(UserError, match="vocabulary"):
        folder.restore(2, "another digest", **SHAPES)


def flip_a_bit(checkpoint):
    for path in checkpoint.rglob("*"):
        if path.stat().st_size > 10_000:
            content = bytearray(path.read_bytes())
            content[5000] ^= 1
            path.write_bytes(content)


DAMAGE = {
    "flipped bit": flip_a_bit,
    "cut files": lambda at: [os.truncate(p, 9) for p in at.glob("weights/**/*") if p.is_file()],
    "no info": lambda at: (at / "info/metadata").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside(folder, damage, tmp_path, caplog):
    DAMAGE[damage](tmp_path / "5")
    contents = {p.relative_to(tmp_path / "5") for p in (tmp_path / "5").rglob("*")}
    with pytest.raises(UserError, match="damaged"):
        folder.restore(5, "digest", **SHAPES)
    step, found = folder.resume("digest", **SHAPES)
    assert step == 4 and (found["weights"]["w"] == NOISE + 4).all()
    assert "Checkpoint 5 is damaged" in caplog.text
    aside = tmp_path / "damaged-5-1"
    assert {p.relative_to(aside) for p in aside.rglob("*")} == contents
    assert folder.steps() == [2, 4]


def test_nothing_moves_if_no_checkpoint_loads(folder, tmp_path):
    for step in "245":
        flip_a_bit(tmp_path / step)
    with pytest.raises(UserError, match="Nothing was changed"):
        folder.resume("digest", **SHAPES)
    assert sorted(os.listdir(tmp_path)) == ["2", "4", "5"]


def test_a_passing_failure_is_no_damage(folder, monkeypatch):
    def unavailable(*args, **options):
        raise ValueError("UNAVAILABLE: try later")

    monkeypatch.setattr(arrays, "read_arrays", unavailable)
    with pytest.raises(RunError, match="Cannot read checkpoint 5 now"):
        folder.resume("digest", **SHAPES)
    assert folder.steps() == [2, 4, 5]


def test_an_unfinished_save_is_cleared(folder, storage, tmp_path):
    (tmp_path / ("6" if storage == "bucket" else "6.orbax-checkpoint-tmp") / "weights").mkdir(
        parents=True
    )
    assert folder.resume("digest", **SHAPES)[0] == 5
    assert sorted(os.listdir(tmp_path)) == ["2", "4", "5"]


def test_values_that_are_not_finite_are_never_saved(tmp_path):
    with pytest.raises(RunError, match="w is not finite"):
        CheckpointWriter(epath.Path(tmp_path), 1).save(1, "", weights={"w": jnp.array([np.inf])})
    assert not os.listdir(tmp_path)


def test_an_array_of_another_shape_is_damage(folder):
    with pytest.raises(UserError, match=r"w is int32 \(5000,\), not int32 \(10,\)"):
        folder.restore(5, "digest", weights={"w": jnp.asarray(NOISE[:10])})
