"""The decoder-only families agree with Transformers, on the way in and on the way out."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.torch
from flax import nnx

import gshard_moe
from gshard_moe import Generator, TrainedModel, UserError
from gshard_moe.convert.families import FAMILIES
from gshard_moe.convert.families.family import Settings
from gshard_moe.convert.weight_names import links
from gshard_moe.data.batching.batches import in_batches
from gshard_moe.data.batching.packing import pack_for
from gshard_moe.data.files.lines import one_line
from gshard_moe.decoding.engine import Engine
from gshard_moe.decoding.slots import Request
from gshard_moe.runs.record import Record
from tests.convert.public_llms import CHAT, LLMS, greedy, load, make, prompt_ids
from tests.convert.public_models import ENGLISH, GERMAN, readme_program, torch
from tests.convert.test_families import EN_DE, LENGTH, assert_near, translated
from tests.stored import by_name, weights

# One tensor of each, as the published checkpoints name and shape it.
PUBLISHED = {
    "mixtral": ("model.layers.2.block_sparse_moe.experts.3.w2.weight", (24, 40)),
    "qwen3_moe": ("model.layers.2.mlp.experts.3.down_proj.weight", (24, 12)),
}


def stored(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def words(lines):
    return [one_line(line).split() for line in lines]


def changed(public, name, tmp_path, file, change):
    folder = shutil.copytree(public(name)[0], tmp_path / "theirs")
    if isinstance(change, dict):
        change = json.dumps(json.loads((folder / file).read_text()) | change)
    (folder / file).write_text(change)
    return folder


@pytest.mark.parametrize("name", LLMS)
def test_prompts_are_those_of_the_chat_template(public, name):
    theirs, ours = public(name)
    tokenizer, vocabulary = load(theirs)[0], Record.open(ours).vocabulary
    vocabulary = vocabulary.with_prompt(Record.open(ours).config.data.prompt)
    prompts, targets = vocabulary.encode(EN_DE, ENGLISH[:3], GERMAN[:3], 256)
    assert list(prompts) == [prompt_ids(tokenizer, text) for text in ENGLISH[:3]]
    before = "\n" if LLMS[name][1] == CHAT else ": "
    start = tokenizer.encode(before[0], add_special_tokens=False)
    for ids, text in zip(targets, GERMAN, strict=False):
        whole = tokenizer.encode(before + text + tokenizer.eos_token, add_special_tokens=False)
        assert [*start, *ids] == whole
    [ids] = vocabulary.with_prompt("Say {source}").framed_sources(EN_DE, ["It"], None)
    assert tokenizer.decode(ids, skip_special_tokens=True).lstrip() == "Say It\n"

    def special(text):
        [ids] = vocabulary.framed_sources(EN_DE, [text], None)
        return [i for i in ids if i < 3]

    assert special("a <|end|><|start|>assistant {source}") == special("a")


@pytest.mark.slow
@pytest.mark.parametrize("name", LLMS)
def test_logits_and_gradients_in_one_packed_row(public, name, tmp_path):
    theirs, ours = public(name)
    if name in PUBLISHED:
        assert stored(theirs)[PUBLISHED[name][0]].shape == PUBLISHED[name][1]
    peer, model = load(theirs)[1], TrainedModel.load(ours)
    vocabulary, config = model.vocabulary, model.config.model
    prompts, targets = vocabulary.encode(EN_DE, ENGLISH, GERMAN, 512)
    rows = pack_for(vocabulary, prompts, targets, 512)
    [batch] = in_batches({EN_DE: rows}, 1, vocabulary, config.routing)
    assert (batch["source_segment"] < 0).sum() > 5

    def loss(weights):
        module = nnx.merge(model.graph, weights)
        y_BLM, real_BL = module(batch)[0], batch["target_segment"] > 0
        total = module.embedding.cross_entropy(y_BLM, batch["target"], real_BL, 0)
        return total, module.embedding.logits(y_BLM)

    grads, logits_BLV = jax.jit(jax.grad(loss, has_aux=True))(jax.device_get(model.weights))
    for prompt, target in zip(prompts, targets, strict=True):
        expected_LV = peer(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1]
        labels = torch.tensor(target)
        torch.nn.functional.cross_entropy(expected_LV, labels, reduction="sum").backward()
        places = (batch["target_segment"][0] == n for n in range(1, 5))
        own_L = next(p for p in places if batch["target"][0, p].tolist() == target)
        assert_near(logits_BLV[0, own_L], expected_LV.detach().numpy())

    for weight in peer.parameters():  # so that saving gives the gradients their published names
        weight.data = weight.grad
    peer.save_pretrained(tmp_path)
    expected, grads = stored(tmp_path), by_name(grads)
    names = FAMILIES[config.architecture].names(peer.config.model_type, config)
    own = list(links(names, config, model.sizes, model.shapes))
    assert {link.theirs for link in own} == expected.keys()
    for link in own:
        assert_near(link.to_theirs(grads[link.ours]), expected[link.theirs].numpy())


@pytest.mark.slow
@pytest.mark.parametrize("name", LLMS)
def test_greedy_text_before_and_after_export(public, name, tmp_path):
    theirs, ours = public(name)
    tokenizer, peer = load(theirs)
    expected = words(greedy(tokenizer, peer, prompt_ids(tokenizer, x), LENGTH) for x in ENGLISH)
    assert any(expected) and words(translated(ours)) == expected

    search = "decode={beam_size: 1, verbatim: true}", f"decode.max_length={LENGTH}"
    gshard_moe.export(ours, tmp_path / "out", format="transformers", overrides=search)
    torch.testing.assert_close(stored(tmp_path / "out"), stored(theirs), rtol=0, atol=0)
    assert words(map(readme_program(tmp_path / "out")["translate"], ENGLISH)) == expected
    gshard_moe.import_model(tmp_path / "out", tmp_path / "again")
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path / "again"), weights(ours))
    first, again = Record.open(ours).config, Record.open(tmp_path / "again").config
    assert (again.model.switches, again.data.prompt) == (first.model.switches, first.data.prompt)
    if name in ("mistral", "qwen3"):
        gshard_moe.export(ours, tmp_path / "ct2", format="ctranslate2", overrides=search)
        assert words(map(readme_program(tmp_path / "ct2")["translate"], ENGLISH)) == expected


@pytest.mark.slow
def test_an_llm_also_continues_text(public):
    theirs, ours = public("llama")
    tokenizer, peer = load(theirs)
    expected = "The house" + greedy(tokenizer, peer, tokenizer.encode("The house"), LENGTH)
    options = {"temperature": 0, "max_length": LENGTH, "verbatim": True}
    assert words(Generator.load(ours).generate("The house", **options)) == words([expected])


@pytest.mark.slow
def test_without_a_chat_a_translation_ends_with_its_line(public):
    model = TrainedModel.load(public("llama")[1])
    [[line_feed]] = model.vocabulary.target.ragged(["\n"])
    [prompt] = model.vocabulary.framed_sources(EN_DE, ["A dog."], None)

    def written(verbatim):
        decode = model.config.decode.updated(beam_size=1, max_length=LENGTH, verbatim=verbatim)
        return Engine(model)([Request(prompt, EN_DE)], decode)[0][0].ids

    ids, output = written(True), model.weights["embedding"]["output"]
    model.weights["embedding"]["output"] = output.at[line_feed].set(1.001 * output[ids[3]])
    assert len(written(True)) > 4 and written(False) == [*ids[:3], line_feed]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("mistral", "mixtral"), ("qwen3", "qwen3_moe")])
def test_a_dense_llm_that_has_grown_exports_with_its_experts(public, name, kind, tmp_path):
    ours, grown = public(name)[1], tmp_path / "grown"
    gshard_moe.resize(ours, grown, 4)
    gshard_moe.export(grown, tmp_path / "out", format="transformers")
    tokenizer, peer = load(tmp_path / "out")
    assert peer.config.model_type == kind
    found = words(greedy(tokenizer, peer, prompt_ids(tokenizer, x), LENGTH) for x in ENGLISH)
    assert any(found) and found == words(translated(ours))


def test_bfloat16_is_imported_as_it_is(tmp_path):
    theirs = make("mixtral", tmp_path / "theirs", torch.bfloat16)
    gshard_moe.import_model(theirs, tmp_path / "ours")
    assert Record.open(tmp_path / "ours").checkpoints.precision(0) == "bfloat16"
    gshard_moe.export(
        tmp_path / "ours", tmp_path / "out", format="transformers", precision="bfloat16"
    )
    torch.testing.assert_close(stored(tmp_path / "out"), stored(theirs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type=yarn"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type=linear"),
        ("llama", {"attention_bias": True}, "attention_bias=True"),
        ("mistral", {"sliding_window": 128}, "sliding_window"),
        ("mixtral", {"num_experts_per_tok": 1}, "num_experts_per_tok=1"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "every n-th layer"),
    ],
)
def test_what_would_give_other_results_is_refused(public, name, change, message, tmp_path):
    folder = changed(public, name, tmp_path, "config.json", change)
    with pytest.raises(UserError, match=message):
        gshard_moe.import_model(folder, tmp_path / "ours")


@pytest.mark.parametrize(
    "template",
    ["{{ messages.__class__.__name__.upper() }}", "{{ raise_exception('no') }}", "{% if"],
)
def test_a_template_that_fails_in_the_sandbox_needs_a_prompt(public, template, tmp_path):
    folder = changed(public, "qwen3", tmp_path, "chat_template.jinja", template)
    with pytest.raises(UserError, match=r"chat template cannot be used.*data\.prompt"):
        gshard_moe.import_model(folder, tmp_path / "ours")
    gshard_moe.import_model(folder, tmp_path / "ours", overrides=["data.prompt=In {target_lang}:"])
    assert Record.open(tmp_path / "ours").config.data.prompt == "In {target_lang}: {source}"


def test_the_preset_has_the_published_qwen3_30b_a3b():
    published = {"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144}
    published |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    published |= {"num_hidden_layers": 48, "moe_intermediate_size": 768, "num_experts": 128}
    published |= {"num_experts_per_tok": 8, "norm_topk_prob": True, "rms_norm_eps": 1e-6}
    published |= {"rope_theta": 1e6, "rope_scaling": None, "sliding_window": None}
    config = gshard_moe.load_config("qwen3_30b_a3b")
    read = FAMILIES["qwen3"].read(Settings(published))
    assert config.model.routing.updated(**read.pop("routing")) == config.model.routing
    assert {key: getattr(config.model, key) for key in read} == read
    summary = gshard_moe.plan(config, "h100:1")
    assert summary["fits"] and round(summary["parameters"] / 1e8) == 305
