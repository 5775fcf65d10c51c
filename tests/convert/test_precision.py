"""Run folders that `export --precision` writes, and what is made from them."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore

import gshard_moe
from gshard_moe import TrainedModel, Translator, UserError
from gshard_moe.kernels.quantization import quantize
from gshard_moe.layers.weights import summed_axis
from gshard_moe.runs import arrays
from gshard_moe.runs.record import Record
from tests.stored import by_name, call, weights

SENTENCES = ["vor 12 Tagen", "3 Meter", "in 5 Stunden"]


@pytest.fixture(scope="module", params=["bfloat16", "int8"])
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def exported(trained, precision, tmp_path_factory):
    folder = tmp_path_factory.mktemp(precision) / "model"
    call("export", f"--workdir={trained}", f"--output={folder}", f"--precision={precision}")
    return folder


def described(folder):
    version = json.loads((folder / "run.json").read_text())["format_version"]
    return version, Record.open(folder).config.decode.precision


def test_the_weights_are_those_that_decoding_would_use(trained, exported, precision):
    def rounded(path, weight):
        if (axis := summed_axis(path)) is None:
            return weight
        if precision == "int8":
            return quantize(weight, axis).restored()
        return weight.astype(jnp.bfloat16)

    source = TrainedModel.load(trained).weights
    expected = by_name(jax.jit(lambda tree: jax.tree.map_with_path(rounded, tree))(source))
    found, before = weights(exported), by_name(source)
    for name, values in found.items():
        np.testing.assert_array_equal(values, expected[name].astype(np.float32), strict=True)
    assert any(x.ndim == 4 and (x != before[name]).any() for name, x in found.items())  # experts
    assert described(exported) == (2, precision)


def test_the_stored_arrays_are_smaller(exported, precision):
    """Not the files: those of so small a model are mostly the store's index."""
    folder = exported / "checkpoints"
    names = Record.open(exported).checkpoints.info(0)["checksums"]["weights"]
    size = sum(arrays.read_part(folder / "0/weights", name, ()).nbytes for name in names)
    share = size / sum(x.nbytes for x in weights(exported).values())
    assert share < {"bfloat16": 0.52, "int8": 0.3}[precision]


@pytest.mark.eight_devices
def test_every_mesh_and_a_piecewise_reader_get_the_same(trained, exported, precision, tmp_path):
    run, expected = Record.open(exported), weights(exported)
    layout, mesh = "sharding.layout=gspmd_2d", "data=2,expert=2,model=2"
    model = TrainedModel.load(run, mesh=mesh, overrides=[layout])
    np.testing.assert_equal(by_name(model.weights), expected)
    stored = TrainedModel.of(run, run.config)
    np.testing.assert_equal({name: stored.read(name) for name in stored.shapes}, expected)

    gshard_moe.export(trained, tmp_path, precision=precision, mesh=mesh, overrides=layout)
    digests = {Record.open(f).checkpoints.digest(0) for f in (tmp_path, exported)}
    assert len(digests) == 1


@pytest.mark.slow
def test_it_translates_as_its_source_does_at_that_precision(trained, exported, precision):
    source = Translator.load(trained, overrides=[f"decode.precision={precision}"])
    found = Translator.load(exported).translate(SENTENCES)
    assert found == source.translate(SENTENCES) and found[0].endswith(" days ago")


def test_one_changed_value_is_damage(exported, precision, tmp_path):
    run = Record.open(shutil.copytree(exported, tmp_path / "copy"))
    name = "embedding.table" + ".integers" * (precision == "int8")
    array = tensorstore.open(arrays._spec(run.checkpoints.folder / "0/weights", name)).result()
    array[3, 5] = np.array(77 if array[3, 5].read().result() != 77 else 78, array.dtype.numpy_dtype)
    with pytest.raises(UserError, match="do not match their checksums"):
        TrainedModel.load(run)
    with pytest.raises(UserError, match=r"damaged: embedding\.table"):
        TrainedModel.of(run, run.config).read("embedding.table")


def test_an_unknown_stored_precision_is_damage(exported, tmp_path):
    path = shutil.copytree(exported, tmp_path / "copy") / "checkpoints/0/info/metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"precision": "int9"}))
    with pytest.raises(UserError, match="Its info cannot be read"):
        TrainedModel.load(tmp_path / "copy")


def test_another_export_is_float32_again(exported, tmp_path):
    gshard_moe.export(exported, tmp_path)
    assert described(tmp_path) == (1, "float32")
    np.testing.assert_equal(weights(tmp_path), weights(exported))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8"], indirect=True)
def test_resizing_and_fine_tuning_go_back_to_float32(exported, tmp_path):
    call("resize", f"--workdir={exported}", f"--output={tmp_path / 'grown'}", "--num_experts=16")
    child = f"--workdir={tmp_path / 'child'}", "--steps=1", "--set=train.eval_every=0"
    call("train", f"--init_from={exported}", *child)
    assert described(tmp_path / "grown") == described(tmp_path / "child") == (1, "float32")
    np.testing.assert_equal(weights(tmp_path / "child", 0), weights(exported))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8"], indirect=True)
def test_it_can_be_trained_in_place(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "copy")
    call("train", f"--workdir={folder}", "--steps=1", "--set=train.eval_every=0")
    assert described(folder) == (2, "int8")  # checkpoint 0 stays
    assert "precision" not in Record.open(folder).checkpoints.info(1)


def test_an_unknown_precision_is_refused(trained, tmp_path, refusal):
    flags = f"--workdir={trained}", f"--output={tmp_path / 'new'}", "--precision=float16"
    assert "Unknown precision 'float16'" in refusal("export", *flags)
    assert not (tmp_path / "new").exists()
