"""`export --precision` for Transformers and CTranslate2."""

import importlib.util

import pytest

import gshard_moe
from gshard_moe import UserError
from tests.convert.public_models import ENGLISH, load, readme_program, torch
from tests.stored import weights


def test_transformers_loads_bfloat16(public, tmp_path):
    theirs, ours = public("t5")
    gshard_moe.export(ours, tmp_path / "out", format="transformers", precision="bfloat16")
    expected = {name: x.bfloat16() for name, x in load(theirs)[1].state_dict().items()}
    torch.testing.assert_close(load(tmp_path / "out")[1].state_dict(), expected, rtol=0, atol=0)
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1
    size = (tmp_path / "out/model.safetensors").stat().st_size
    assert size < 0.6 * (theirs / "model.safetensors").stat().st_size


def test_transformers_is_refused_int8(public, tmp_path):
    with pytest.raises(UserError, match=r"int8 weights\. Take --precision=bfloat16"):
        gshard_moe.export(public("t5")[1], tmp_path / "x", format="transformers", precision="int8")
    assert not list(tmp_path.iterdir())


def test_an_int8_run_folder_goes_on_to_transformers(public, tmp_path):
    gshard_moe.export(public("t5")[1], tmp_path / "int8", precision="int8")
    gshard_moe.export(tmp_path / "int8", tmp_path / "out", format="transformers")
    found = load(tmp_path / "out")[1].shared.weight.detach().numpy()
    assert (found == weights(tmp_path / "int8")["embedding.table"][: len(found)]).all()


@pytest.mark.parametrize(("precision", "share"), [("bfloat16", 0.6), ("int8", 0.45)])
def test_ctranslate2_quantises(public, precision, share, tmp_path):
    for name in "float32", precision:
        gshard_moe.export(public("t5")[1], tmp_path / name, format="ctranslate2", precision=name)
    full, reduced = (tmp_path / name / "model.bin" for name in ("float32", precision))
    assert reduced.stat().st_size < share * full.stat().st_size
    program = readme_program(tmp_path / precision)
    assert program["translator"].compute_type.startswith("int8") == (precision == "int8")
    assert any(map(program["translate"], ENGLISH))


def test_ctranslate2_needs_pytorch_for_bfloat16(public, tmp_path, monkeypatch):
    ours, find = public("t5")[1], importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "torch" and find(name))
    with pytest.raises(UserError, match="needs PyTorch"):
        gshard_moe.export(ours, tmp_path / "out", format="ctranslate2", precision="bfloat16")
