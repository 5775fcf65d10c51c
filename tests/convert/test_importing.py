"""What `import` reads, what it refuses, and how much memory it takes."""

import json
import os
import resource
import shutil

import numpy as np
import pytest
import safetensors.numpy

import gshard_moe
from gshard_moe.runs.record import Record
from tests.commands import command
from tests.convert.public_models import load, torch
from tests.stored import weights

QUERY = "encoder.block.1.layer.0.SelfAttention.q.weight"


@pytest.fixture
def folder(public, tmp_path):
    return shutil.copytree(public("t5")[0], tmp_path / "my [model]")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = safetensors.numpy.load_file(path := folder / "model.safetensors") | changes
    safetensors.numpy.save_file({k: x for k, x in tensors.items() if x is not None}, path)


class Program:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def pickle(folder, content, **options):
    (folder / "model.safetensors").unlink()
    torch.save(content, folder / "pytorch_model.bin", **options)


FAULTS = {
    "unknown architecture 'bart'": lambda f: edit_config(f, model_type="bart"),
    f"lacks the tensor {QUERY}": lambda f: edit_tensors(f, {QUERY: None}),
    "lacks the tensor shared.weight": lambda f: edit_tensors(f, {"shared.weight": None}),
    "lacks the tensor lm_head.weight": lambda f: edit_config(f, tie_word_embeddings=False),
    "surplus tensor adapter.weight": lambda f: edit_tensors(f, {"adapter.weight": np.ones(2)}),
    f"{QUERY} has the shape [24, 12]": lambda f: edit_tensors(f, {QUERY: np.ones((24, 12))}),
    f"{QUERY} has values": lambda f: edit_tensors(f, {QUERY: np.full((12, 24), np.nan)}),
    f"{QUERY} is quantised": lambda f: edit_tensors(f, {QUERY: np.ones((12, 24), np.int8)}),
    "layer_norm_epsilon=0.1": lambda f: edit_config(f, layer_norm_epsilon=0.1),
    "'vocab_size' in quotes": lambda f: edit_config(f, vocab_size="200"),
    "feed_forward_proj=tanh": lambda f: edit_config(f, feed_forward_proj="tanh"),
    "model.safetensors is damaged": lambda f: os.truncate(f / "model.safetensors", 9000),
    "holds more than tensors": lambda f: pickle(f, {"shared.weight": Program()}),
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "has no tokenizer": lambda f: [(f / n).unlink() for n in ("tokenizer.json", "spiece.model")],
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_named_and_nothing_is_left(folder, words, refusal, monkeypatch):
    monkeypatch.chdir(folder.parent)
    FAULTS[words](folder)
    assert words in refusal("import", f"--source={folder}", "--output=out")
    assert os.listdir() == [folder.name]


def test_other_mistakes(folder, public, refusal, tmp_path):
    flags = "import", f"--source={folder}", f"--output={tmp_path / 'out'}"
    assert "is no folder" in refusal(*flags, f"--source={tmp_path / 'gone'}")
    assert "already holds a run" in refusal(*flags, f"--output={public('t5')[1]}")
    assert "cannot be set" in refusal(*flags, "--set=model.activation=gelu")


def test_nllb_moe_as_it_was_published_without_an_output_layer(public, tmp_path, refusal):
    folder = shutil.copytree(public("nllb_moe")[0], tmp_path / "bare")
    load(folder)[1].model.save_pretrained(folder)
    flags = f"--source={folder}", f"--output={tmp_path / 'out'}"
    assert "balance=loss" in refusal("import", *flags, "--set=model.routing.balance=bias")
    gshard_moe.import_model(folder, tmp_path / "out")
    np.testing.assert_equal(weights(tmp_path / "out"), weights(public("nllb_moe")[1]))


def test_tokens_that_were_added_beside_a_sentencepiece_model(public, tmp_path, refusal):
    folder = shutil.copytree(public("m2m100")[0], tmp_path / "more")
    number = Record.open(public("m2m100")[1]).vocabulary.source.size
    (folder / "added_tokens.json").write_text(json.dumps({"covid": number}))
    assert "added token 'covid'" in refusal(
        "import", f"--source={folder}", f"--output={tmp_path / 'out'}"
    )
    (folder / "added_tokens.json").write_text(json.dumps({"__gsw__": number}))
    gshard_moe.import_model(folder, tmp_path / "out")
    assert Record.open(tmp_path / "out").vocabulary.target_prefix("gsw") == [number]


@pytest.mark.parametrize("form", ["pickle", "old pickle", "bfloat16 shards"])
def test_the_forms_of_weights(folder, public, form, tmp_path):
    model = load(folder)[1]
    if "pickle" in form:
        pickle(folder, model.state_dict(), _use_new_zipfile_serialization=form == "pickle")
    else:
        (folder / "model.safetensors").unlink()
        model.bfloat16().save_pretrained(folder, max_shard_size="20KB")
    gshard_moe.import_model(folder, tmp_path / "out")
    found, tolerance = weights(tmp_path / "out"), 0 if "pickle" in form else 2**-8
    for name, expected in weights(public("t5")[1]).items():
        np.testing.assert_allclose(found[name], expected, tolerance)


@pytest.mark.slow
def test_a_model_several_times_the_size_of_memory(public, tmp_path):
    """Without PyTorch, too. The 5 GiB are in half precision in their files."""
    cap, experts, hidden = 1280 << 20, 128, 112_000
    folder = shutil.copytree(public("switch")[0], tmp_path / "big")
    small = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    edit_config(folder, num_experts=experts, d_ff=hidden)
    places = {}
    for e in range(experts):
        shard = {}
        for name, tensor in small.items():
            if "expert_0" in name or (e == 0 and "expert_" not in name):
                shape = [{40: hidden}.get(n, n) for n in tensor.shape]
                shape = [experts, 24] if "classifier" in name else shape
                shard[name.replace("expert_0", f"expert_{e}")] = np.full(shape, e, np.float16)
        safetensors.numpy.save_file(shard, folder / f"{e}.safetensors")
        places |= dict.fromkeys(shard, f"{e}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    command("import", "--source=big", "--output=out", cwd=tmp_path, preexec_fn=limit)
    run = Record.open(tmp_path / "out")
    assert sum(path.stat().st_size for path in (tmp_path / "out").rglob("*")) > 4 * cap
    name, digest = (
        "decoder.repeats.0.blocks.1.feed_forward.wo",
        run.vocabulary.digest,
    )
    found = run.checkpoints.read_weight(0, digest, name)
    assert found[0, :, -1, -1].tolist() == list(range(experts))
    for big in folder, tmp_path / "out":
        shutil.rmtree(big)


@pytest.mark.parametrize("name", ["marian", "marian_two_tables"])
def test_marian_follows_its_config_on_a_stored_output_layer(public, name, tmp_path):
    folder = shutil.copytree(public(name)[0], tmp_path / "stale")
    stale_VM = np.ones(load(folder)[1].lm_head.weight.shape, np.float32)
    edit_tensors(folder, {"lm_head.weight": stale_VM})
    if name == "marian_two_tables":  # which Transformers may have saved under the other name
        table_VM = weights(public(name)[1])["embedding.table"][: len(stale_VM)]
        edit_tensors(folder, {"model.decoder.embed_tokens.weight": table_VM})
    gshard_moe.import_model(folder, tmp_path / "tied")
    np.testing.assert_equal(weights(tmp_path / "tied"), weights(public(name)[1]))
    edit_config(folder, tie_word_embeddings=False)
    gshard_moe.import_model(folder, tmp_path / "untied")
    assert (weights(tmp_path / "untied")["embedding.output"][: len(stale_VM)] == 1).all()
