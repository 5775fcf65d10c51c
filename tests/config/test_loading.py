import re
from pathlib import Path

import pytest

from gshard_moe.config import Config, Source, load_config, to_yaml
from gshard_moe.config.loading import presets
from gshard_moe.errors import UserError


@pytest.fixture
def write(tmp_path):
    def write(text, name="own.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", presets())
def test_presets_survive_a_round_trip(name, write):
    config = load_config(name)
    assert load_config(write(to_yaml(config))) == config


def test_own_corpus_inherits_directions_only(write, tmp_path):
    data = load_config(write("extends: multi30k\ndata: {train: 'a/t.{lang}'}")).data
    assert data.train == (Source(path=f"{tmp_path}/a/t.{{lang}}"),)
    assert (data.dev, data.test, data.checksums) == ((), (), {})
    assert data.directions == ("de-en", "fr-en", "cs-en")


def test_set_starts_paths_at_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = load_config("tiny", ["data.test={pair} #1/t.{lang}"]).data
    assert data.test[0].path == f"{tmp_path}/{{pair}} #1/t.{{lang}}"
    assert data.train == (Source(path="cldr"),)


def test_yaml_reads_norwegian_and_exponents(write):
    text = "data: {train: {files: {no: a, en: b}}}\ntrain: {optimizer: {learning_rate: 1e-3}}"
    config = load_config(write(text))
    assert list(config.data.train[0].files) == ["no", "en"]
    assert config.train.optimizer.learning_rate == 0.001


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {widht: 8}", "Unknown config key 'model.widht'. Did you mean 'width'"),
        ("num_experts: 8", "Did you mean 'model.num_experts'"),
        ("data: {train: {path: a, wieght: 2}}", "Did you mean 'weight'"),
        ("model: {width: -1}", "model.width.*got -1"),
        ("model: {kv_heads: 3}", "must be a multiple of kv_heads"),
        ("model: {rope_base: 500}", "no effect unless model.positions is rotary"),
        ("model: {positions: rotary, head_size: 7}", "an even model.head_size"),
        ("model: 3", "not a mapping"),
        ("data: {directions: [pt-BR-en]}", "pt-BR:en"),
        ("model: {routing: {group_size: 1000}}", "group_size to 1024"),
        ("extends: tini", "Did you mean 'tiny'"),
        ("extends: own.yaml", "extends itself"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("- a", "must hold a mapping"),
    ],
)
def test_mistakes_are_explained(write, text, message):
    with pytest.raises(UserError, match=message):
        load_config(write(text))


def test_the_manual_lists_every_key_with_its_default():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    keys = page.partition("## Keys")[2]
    listed = re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|", keys, re.MULTILINE)
    assert [key for key, _ in listed] == [key for key, _ in Config().leaves()]
    defaults = [f"{key}={value}" for key, value in listed]
    assert load_config("tiny", defaults) == Config()
    assert all(f"| `{name}` |" in page for name in Source.model_fields)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_encodings_and_line_ends(tmp_path, encoding):
    (path := tmp_path / "é [1].yaml").write_bytes(
        "seed: 3\r\n# Grüße\r\ndata: {train: é}".encode(encoding)
    )
    config = load_config(path)
    assert (config.seed, config.data.train[0].path) == (3, f"{tmp_path}/é")


BOMB = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\n# Gr\xfc\xdfe", "line 2: byte 0xfc"),
        (b"[" * 5000, "20 levels"),
        (b"a: &a [*a]", "20 levels"),
        (BOMB.encode(), "aliases"),
        (b"seed: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
    ids=["latin-1", "deep", "circular", "aliases", "object"],
)
def test_files_that_are_no_config(tmp_path, content, message):
    (tmp_path / "own.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "own.yaml")
