"""The config that trains, without any training."""

import pytest

from gshard_moe import UserError, load_config
from gshard_moe.runs.record import Record
from gshard_moe.runs.resolve import resolve
from tests.released.observe import FIRST


@pytest.fixture(scope="module")
def record():
    return Record.open(FIRST / "adamw")


def test_a_new_run_computes_in_the_fastest_type():
    config = load_config("tiny", ["model.dtype=auto"])
    assert resolve(config, None, None, dtype="bfloat16").model.dtype == "bfloat16"
    assert config.model.dtype == "auto"


def test_a_run_keeps_the_defaults_that_it_began_with(record):
    tree = record.config.model_dump(exclude={"model": {"dtype", "fused_attention"}})
    del tree["data"]["normalize"]
    asked = type(record.config).of(tree)
    assert (asked.model.dtype, asked.model.fused_attention, asked.data.normalize) == (
        "auto",
        None,
        True,
    )
    assert resolve(asked, record, None, dtype="bfloat16") == record.config
    assert record.config.model.dtype == "float32" and not record.config.data.normalize


@pytest.mark.parametrize(
    ("key", "value", "may_fine_tune"),
    [
        ("model.width", 64, False),
        ("model.activation", "gelu", False),
        ("data.vocab.algorithm", "unigram", False),
        ("data.normalize", True, True),
        ("train.optimizer.name", "muon", True),
        ("train.freeze", ["routers"], True),
    ],
)
def test_what_checkpoints_depend_on_is_fixed(record, key, value, may_fine_tune):
    config = record.config.with_values({key: value})
    with pytest.raises(UserError, match=f"different model: {key}"):
        resolve(config, record, None, dtype="float32")
    chosen = type(config).of(config.model_dump())
    if may_fine_tune:
        assert resolve(chosen, None, record, dtype="float32")[key] == config[key]
    else:
        with pytest.raises(UserError, match=f"different model: {key}"):
            resolve(chosen, None, record, dtype="float32")
