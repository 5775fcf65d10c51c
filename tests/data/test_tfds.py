import importlib.util

import pytest
import tensorflow_datasets as tfds

from gshard_moe.errors import RunError, UserError
from tests.commands import command, metrics, settings

PAIRS = [(f"{n} Hunde für dich", f"{n} dogs for you") for n in range(30)]
FIELDS = ("source_language", "source_sentence", "target_language", "target_sentence")


def prepare(name, features, example, folder):
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    examples = [(i, example(*pair)) for i, pair in enumerate(PAIRS)]

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {"train": self._generate_examples(30), "validation": self._generate_examples(3)}

        def _generate_examples(self, count):
            return examples[:count]

    Builder.name = name
    builder = Builder(data_dir=folder, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return {"path": f"tfds:{name}", "data_dir": str(folder)}


SCHEMAS = {
    "by_language": (tfds.features.Translation(["de", "en"]), lambda de, en: {"de": de, "en": en}),
    "parallel_lists": (
        tfds.features.FeaturesDict(
            {
                "translations": tfds.features.TranslationVariableLanguages(["de", "en", "fr"]),
                "talk_name": tfds.features.Text(),
            }
        ),
        lambda de, en: {"translations": {"de": de, "en": en}, "talk_name": "dogs"},
    ),
    "source_and_target": (
        tfds.features.FeaturesDict({name: tfds.features.Text() for name in FIELDS}),
        lambda de, en: dict(zip(FIELDS, ("de", de, "en", en), strict=True)),
    ),
}


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_schema_gives_the_pairs(schema, tmp_path, read):
    source = prepare(schema, *SCHEMAS[schema], tmp_path)
    assert {k: sorted(v) for k, v in read(source, "xx-en").items()} == {"de-en": sorted(PAIRS)}
    assert len(read(source | {"split": "train[:4]"})["de-en"]) == 4
    with pytest.raises(UserError, match="no split 'test'"):
        read(source | {"split": "test"})


@pytest.mark.parametrize("name", ["gone.zip", "wrong.zip"])
def test_a_download_that_fails_is_explained(name, server, write, tmp_path, read, monkeypatch):
    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=SCHEMAS["by_language"][0])

        def _split_generators(self, manager):
            return {"train": self._generate_examples(manager.download_and_extract(url))}

        def _generate_examples(self, path):
            return []

    url = f"{server}/{name}"
    (tmp_path / "wrong.zip").write_text("<html>This domain is for sale.</html>")
    monkeypatch.setattr(tfds, "builder", lambda *_, **__: Builder(data_dir=tmp_path / "data"))
    with pytest.raises(RunError, match="Could not download tfds:talks"):
        read({"path": "tfds:talks", "data_dir": str(tmp_path)})


def test_an_unknown_name(tmp_path, read):
    with pytest.raises(UserError, match="no dataset 'nothing_here'"):
        read({"path": "tfds:nothing_here", "data_dir": str(tmp_path)})


@pytest.mark.skipif(
    bool(importlib.util.find_spec("tensorflow")), reason="it would download the set"
)
@pytest.mark.parametrize(
    "name",
    [
        "wmt14_translate/de-en",
        "wmt19_translate/zh-en",
        "ted_multi_translate",
        "ted_hrlr_translate/pt_to_en",
        "para_crawl/ende",
        "opus/medical",
        "flores/neen",
        "tatoeba/tatoeba_de",
    ],
)
def test_the_usual_sets_resolve_and_name_the_extra(name, tmp_path, read):
    with pytest.raises(UserError, match=r"needs TensorFlow.*\[tensorflow\]"):
        read({"path": f"tfds:{name}", "data_dir": str(tmp_path)})


@pytest.mark.slow
def test_trains_without_tensorflow(tmp_path):
    source = prepare("pets", *SCHEMAS["by_language"], tmp_path / "data")
    # Commands import from their working directory first, so this hides an installed TensorFlow.
    (tmp_path / "tensorflow.py").write_text("raise ModuleNotFoundError(name='tensorflow')")
    overrides = settings(f"data.train={source}", "data.directions=de-en", "model.num_experts=1")
    command("train", "--config=tiny", "--steps=40", *overrides, cwd=tmp_path)
    lines = metrics(tmp_path / "runs/tiny")
    assert lines[-1]["loss"] < lines[0]["loss"] - 1


def test_a_language_model_reads_a_text_feature(tmp_path, read):
    features = tfds.features.FeaturesDict(dict.fromkeys(["title", "body"], tfds.features.Text()))
    source = prepare(
        "pages", features, lambda de, en: {"title": de, "body": f"{en}\nend"}, tmp_path
    )
    lines = [line for _, line in read(source | {"columns": {"en": "body"}}, "en")["en"]]
    assert sorted(lines) == sorted([en for _, en in PAIRS] + ["end"] * 30)
    with pytest.raises(UserError, match="Which feature"):
        read(source, "en")


@pytest.mark.parametrize(("name", "is_undone"), [("ted_multi_translate", True), ("talks", False)])
def test_the_ted_talks_are_detokenised(name, is_undone, tmp_path, read, monkeypatch):
    tokenised = {
        "de": "&quot; Ja &quot; , sagte sie ( leise ) .",
        "en": "It &apos;s 5 % &amp; I don &apos;t care .",
        "fr": "C&apos; est l&apos; été .",
    }
    features = SCHEMAS["parallel_lists"][0]
    source = prepare(
        name, features, lambda *_: {"translations": tokenised, "talk_name": ""}, tmp_path
    )
    monkeypatch.setattr(
        "gshard_moe.data.formats.tfds._prepared",
        lambda *_: tfds.builder_from_directory(tmp_path / name / "1.0.0"),
    )
    found = {direction: pairs[0] for direction, pairs in read(source, "xx-en").items()}
    de, en, fr = '"Ja", sagte sie (leise).', "It's 5% & I don't care.", "C'est l'été."
    de, en, fr = (de, en, fr) if is_undone else tokenised.values()
    assert found == {"de-en": (de, en), "fr-en": (fr, en)}
