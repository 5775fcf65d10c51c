"""Each family agrees with Transformers and CTranslate2, on the way in and on the way out."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import gshard_moe
from gshard_moe import TrainedModel, Translator, UserError
from gshard_moe.config import Direction
from gshard_moe.convert import to_transformers
from gshard_moe.convert.families import FAMILIES
from gshard_moe.convert.weight_names import links
from gshard_moe.data.batching.batches import in_batches
from gshard_moe.data.batching.packing import pack
from gshard_moe.models import VocabSizes
from gshard_moe.runs.record import Record
from tests.convert.public_models import (
    ENGLISH,
    GERMAN,
    MODELS,
    RAW,
    encoded,
    greedy,
    load,
    readme_program,
    torch,
)
from tests.stored import by_name, weights

EN_DE, LENGTH = Direction("en", "de"), 12
SPARSE = ("switch", "nllb_moe")


def translated(folder, sentences=ENGLISH):
    options = {"beam_size": 1, "max_length": LENGTH, **RAW}
    return Translator.load(folder).translate(sentences, "de", "en", **options)


def words(lines):
    """Tokenizers differ in the spaces that they leave where a special token stood."""
    return [line.split() for line in lines]


@pytest.mark.parametrize("name", MODELS)
def test_token_ids(public, name):
    theirs, ours = public(name)
    tokenizer, vocabulary = load(theirs)[0], Record.open(ours).vocabulary
    sources, targets = vocabulary.encode(EN_DE, ENGLISH, GERMAN, 256)
    for i, pair in enumerate(zip(sources, targets, strict=True)):
        expected = encoded(name, tokenizer, ENGLISH[i], GERMAN[i])
        assert list(pair) == [ids[0].tolist() for ids in expected.values()]
        assert vocabulary.decode_target(pair[1][:-1]) == GERMAN[i]
    special = set(vocabulary.source.textless()) - set(vocabulary.source.byte_ids())
    [ids] = vocabulary.source.ragged(["a </s> <pad></s> deu_Latn __de__ >>deu<< <extra_id_0>"])
    assert special and special.isdisjoint(ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_in_one_packed_row(public, name):
    theirs, ours = public(name)
    (tokenizer, peer), model = load(theirs), TrainedModel.load(ours)
    vocabulary, config = model.vocabulary, model.config.model
    rows = pack(*vocabulary.encode(EN_DE, ENGLISH, GERMAN, 256), 256)
    [batch] = in_batches({EN_DE: rows}, 1, vocabulary, config.routing)
    assert batch["target_segment"].max() == len(ENGLISH)

    def loss(weights):
        module = nnx.merge(model.graph, weights)
        y_BLM, real_BL = module(batch)[0], batch["target_segment"] > 0
        total = module.embedding.cross_entropy(y_BLM, batch["target"], real_BL, 0)
        return total, module.embedding.logits(y_BLM)

    grads, logits_BLV = jax.jit(jax.grad(loss, has_aux=True))(jax.device_get(model.weights))
    if hasattr(peer, "final_logits_bias"):
        peer.final_logits_bias.requires_grad_()
    for pair in zip(ENGLISH, GERMAN, strict=True):
        inputs = encoded(name, tokenizer, *pair)
        labels = inputs["labels"][0]
        [expected_LV] = peer(**inputs).logits
        torch.nn.functional.cross_entropy(expected_LV, labels, reduction="sum").backward()
        places = (batch["target_segment"][0] == n for n in range(1, 5))
        own_L = next(p for p in places if batch["target"][0, p].tolist() == labels.tolist())
        assert_near(logits_BLV[0, own_L], expected_LV.detach().numpy())

    grads = by_name(grads)
    kind = json.loads((theirs / "config.json").read_text())["model_type"]
    names = FAMILIES[config.architecture].names(kind, config)
    shapes, tensors = {k: g.shape for k, g in grads.items()}, peer.state_dict(keep_vars=True)
    found, expected = [], []
    for link in links(names, config, VocabSizes(*vocabulary.sizes), shapes):
        grad = tensors[link.theirs].grad
        found.append(link.to_theirs(grads[link.ours]).ravel() * link.scale**2)
        expected.append(np.zeros_like(found[-1]) if grad is None else grad.numpy().ravel())
        if link.ours == "embedding.table":  # PyTorch leaves out the gradient of padding
            pad = slice(vocabulary.ids.pad * config.width, (vocabulary.ids.pad + 1) * config.width)
            found[-1][pad] = expected[-1][pad]
    assert_near(np.concatenate(found), np.concatenate(expected))


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_greedy_text_before_and_after_export(public, name, tmp_path, monkeypatch):
    theirs, ours = public(name)
    tokenizer, peer = load(theirs)
    expected = words(greedy(name, tokenizer, peer, text, LENGTH) for text in ENGLISH)
    assert any(expected) and words(translated(ours)) == expected

    if name in SPARSE:
        monkeypatch.setattr(to_transformers, "SHARD_BYTES", 50_000)
    gshard_moe.export(ours, tmp_path / "out", format="transformers")
    tokenizer, exported = load(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), peer.state_dict(), rtol=1e-6, atol=0)
    assert words(greedy(name, tokenizer, exported, text, LENGTH) for text in ENGLISH) == expected
    gshard_moe.import_model(tmp_path / "out", tmp_path / "again")
    jax.tree.map(assert_near, weights(tmp_path / "again"), weights(ours))

    if name in SPARSE:
        with pytest.raises(UserError, match=r"no experts.*--format=transformers or gshard"):
            gshard_moe.export(ours, tmp_path / "ct2", format="ctranslate2")
        return
    gshard_moe.export(ours, tmp_path / "ct2", format="ctranslate2")
    program = readme_program(tmp_path / "ct2")
    start, options = program["START"], {"beam_size": 1, "min_decoding_length": 0}
    vocabulary = Record.open(ours).vocabulary
    for text, wanted in zip(ENGLISH, expected, strict=True):
        source = [*program["PREFIX"], *program["tokenizer"].tokenize(text), program["END"]]
        options["max_decoding_length"] = LENGTH + len(start)
        [result] = program["translator"].translate_batch([source], [start], **options)
        ids = {vocabulary.piece(i, "target"): i for i in range(len(vocabulary.writable()))}
        assert vocabulary.decode_target([ids[t] for t in result.hypotheses[0]]).split() == wanted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "top_k", "refusal"),
    [
        ("t5", 2, "Switch needs model.routing.top_k=1, not 2"),
        ("t5", 1, None),
        ("nllb", 2, None),
        ("marian", 2, "Marian has no experts"),
    ],
)
def test_dense_to_experts_keeps_the_translations(public, name, top_k, refusal, tmp_path, caplog):
    ours, grown = public(name)[1], tmp_path / "grown"
    gshard_moe.resize(ours, grown, 8, overrides=[f"model.routing.top_k={top_k}"])
    expected = translated(ours)
    assert any(expected) and translated(grown) == expected
    assert "cannot be exported to ctranslate2" in caplog.text
    if refusal:
        assert refusal in caplog.text
        with pytest.raises(UserError, match=refusal):
            gshard_moe.export(
                grown, tmp_path / "out", format="transformers", overrides="model.routing.top_k=1"
            )
        assert [path.name for path in tmp_path.iterdir()] == ["grown"]
        return
    assert "cannot be exported to transformers" not in caplog.text
    gshard_moe.export(grown, tmp_path / "out", format="transformers")
    tokenizer, peer = load(tmp_path / "out")
    assert peer.config.num_experts == 8
    assert words(greedy(name, tokenizer, peer, text, LENGTH) for text in ENGLISH) == words(expected)
