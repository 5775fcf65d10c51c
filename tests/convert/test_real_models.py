"""The public T5 models, SmolLM2 and a sentence encoder, with their real weights."""

import gzip
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest

import gshard_moe
from gshard_moe.config import Direction
from gshard_moe.data.batching.batches import in_batches
from gshard_moe.data.batching.packing import pack
from gshard_moe.data.files.lines import one_line
from gshard_moe.metrics.registry import scorer
from tests.convert import public_llms
from tests.convert.public_models import ENGLISH, GERMAN, RAW, encoded, load, readme_program, torch
from tests.stored import in_process

PREFIX, LONGEST = "translate English to German: ", 48


def is_unavailable(error):
    """The Hub is switched off, or says that it does not give the model. All else is a failure."""
    causes = [error, error.__cause__]
    statuses = {getattr(getattr(own, "response", None), "status_code", None) for own in causes}
    return huggingface_hub.constants.HF_HUB_OFFLINE or bool(statuses & {401, 403, 404})


def download(name):
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except Exception as error:
        if not is_unavailable(error):
            raise
        pytest.skip(f"{name} is not available here: {error}")


@pytest.fixture(scope="module", params=["google-t5/t5-small", "google/flan-t5-small"])
def real(request, tmp_path_factory):
    """Its name, and the run folder."""
    download(request.param)
    folder = tmp_path_factory.mktemp("real") / "run"
    in_process("import", f"--source={request.param}", f"--output={folder}")
    return request.param, folder


@pytest.mark.slow
def test_logits(real):
    (tokenizer, peer), model = (
        load(real[0]),
        gshard_moe.TrainedModel.load(real[1]),
    )
    direction, vocabulary = Direction("en", "de"), model.vocabulary
    rows = pack(*vocabulary.encode(direction, ENGLISH[1:2], GERMAN[1:2], 40), 40)
    [batch] = in_batches({direction: rows}, 1, vocabulary, model.config.model.routing)
    module = model.module()
    found_LV = jax.jit(lambda module: module.embedding.logits(module(batch)[0]))(module)[0]
    with torch.no_grad():
        [expected_LV] = peer(**encoded("t5", tokenizer, ENGLISH[1], GERMAN[1])).logits.numpy()
    assert (
        np.abs(found_LV[: len(expected_LV)] - expected_LV).max() < 1e-4 * np.abs(expected_LV).max()
    )


@pytest.mark.slow
@pytest.mark.parametrize("real", ["google-t5/t5-small"], indirect=True)
def test_real_text(real, tmp_path):
    expected = {
        "THE DOOR IS CLOSED.": "DIE TÜR IST GESCHLOSSEN.",
        "The do\xador is\xa0closed.\u200e": "Die Tür ist geschlossen.",
        "Şahin is here. Şahin is here.": "Şahin ist hier. Şahin ist hier.",
        "Take 5 µg a day.": "Nehmen Sie 5 µg pro Tag.",
        "The <b>door</b> is closed. 🚪": "Die <b>Tür</b> ist geschlossen. 🚪",
        "If a < b, press {name} and then ^C.": "Wenn ein < b, drücken Sie {name} und dann ^C.",
        "See example.org/help/first-steps for details.": (
            "Weitere Informationen finden Sie unter example.org/help/first-steps."
        ),
        "Changes are saved.": "Veränderungen werden gespeichert.",  # as T5 has no Ä
    }
    translator = gshard_moe.Translator(gshard_moe.TrainedModel.load(real[1]))
    assert translator.translate(list(expected), "de") == list(expected.values())
    for format in "transformers", "ctranslate2":
        gshard_moe.export(real[1], tmp_path / format, format=format)
        translate = readme_program(tmp_path / format)["translate"]
        assert translate("Changes are saved.") == expected["Changes are saved."]


@pytest.mark.slow
def test_greedy_text_on_wmt22(real, corpora, tmp_path):
    name, folder = real
    lines = (corpora / "wmt22/generaltest2022.de-en.ref.A.en").read_text("utf-8").splitlines()
    lines = sorted(lines[:200], key=len)
    tokenizer, peer = load(name)
    expected = []
    for start in range(0, len(lines), 50):
        texts = [PREFIX + line for line in lines[start : start + 50]]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        output = peer.generate(**inputs, max_new_tokens=LONGEST, num_beams=1)
        expected += [
            text.split() for text in tokenizer.batch_decode(output, skip_special_tokens=True)
        ]
    translator = gshard_moe.Translator(gshard_moe.TrainedModel.load(folder))
    found = translator.translate(lines, "de", beam_size=1, max_length=LONGEST, **RAW)
    assert sum(line.split() == words for line, words in zip(found, expected, strict=True)) >= 198

    for format in "transformers", "ctranslate2":
        overrides = "decode.beam_size=1", "decode.verbatim=true"
        gshard_moe.export(folder, tmp_path / format, format=format, overrides=overrides)
        translate = readme_program(tmp_path / format)["translate"]
        assert [translate(line).split() for line in lines[:100:10]] == expected[:100:10]


smol = pytest.mark.parametrize("real", ["HuggingFaceTB/SmolLM2-135M-Instruct"], indirect=True)


@pytest.mark.slow
@smol
def test_an_llms_logits_and_size(real):
    (tokenizer, peer), model = public_llms.load(real[0]), gshard_moe.TrainedModel.load(real[1])
    direction, vocabulary = Direction("en", "de"), model.vocabulary
    [prompt], [target] = vocabulary.encode(direction, ENGLISH[2:3], GERMAN[2:3], 96)
    assert prompt == public_llms.prompt_ids(tokenizer, ENGLISH[2])
    rows = pack([prompt], [target], 96, joined=True)
    [batch] = in_batches({direction: rows}, 1, vocabulary, model.config.model.routing)
    found_LV = jax.jit(lambda module: module.embedding.logits(module(batch)[0]))(model.module())[0]
    with torch.no_grad():
        [expected_LV] = peer(torch.tensor([prompt + target[:-1]])).logits.numpy()
    difference = np.abs(found_LV[: len(expected_LV)] - expected_LV).max()
    assert difference < 1e-4 * np.abs(expected_LV).max()
    size = sum(path.stat().st_size for path in real[1].rglob("*") if path.is_file())
    assert size < 2.1 * peer.num_parameters()


@pytest.mark.slow
@smol
def test_an_llms_greedy_text_on_multi30k(real, corpora):
    lines = gzip.decompress((corpora / "multi30k/val.en.gz").read_bytes()).decode().splitlines()
    lines = sorted(lines[:200], key=len)
    (tokenizer, peer), expected = public_llms.load(real[0]), []
    for start in range(0, len(lines), 50):
        ids = [public_llms.prompt_ids(tokenizer, line) for line in lines[start : start + 50]]
        inputs = tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")
        output = peer.generate(**inputs, max_new_tokens=24)[:, inputs.input_ids.shape[1] :]
        expected += map(one_line, tokenizer.batch_decode(output, skip_special_tokens=True))
    translator = gshard_moe.Translator.load(real[1])
    found = translator.translate(lines, "de", "en", beam_size=1, max_length=24, **RAW)
    assert sum(a.split() == b.split() for a, b in zip(found, expected, strict=True)) >= 198


@pytest.mark.slow
def test_the_example_of_a_learned_metric_prefers_a_paraphrase():
    download("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    gshard_moe.load_plugin(Path(__file__).parents[2] / "examples/own_metric.py")
    texts = ["The house is small.", "It's a tiny home.", "The mouse is tall."]
    found = scorer("similarity", None).statistics([""] * 3, texts, [texts[:1]] * 3)
    same, paraphrase, other = found[:, 0]
    assert same == pytest.approx(1) and same > paraphrase > other + 0.2


@pytest.mark.slow
@pytest.mark.parametrize("real", ["google-t5/t5-small"], indirect=True)
def test_a_term_takes_the_place_of_the_models_own_word(real):
    glossary = {"case": "Kundenvorgang", "oil": "Öl", "house": "Gebäude"}
    sources = ["When a case is created, an email is sent.", "The house has no oil."]
    first, second = gshard_moe.Translator.load(real[1]).translate(sources, "de", glossary=glossary)
    assert first.startswith("Wenn ein Kundenvorgang") and "Fall" not in first
    assert second == "Das Gebäude hat keine Öl."  # its article is wrong without a glossary too
