"""The code and the commands of the latest release's manual still run."""

import gzip
import importlib
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.config.loading import presets
from tests.released.observe import HERE
from tests.stored import in_process

STORED = HERE / "ffb4b15"
PAGES = json.loads((STORED / "manual.json").read_text("utf-8"))

# Files with the names of presets stand in for them, to make the runs short.
_SHORT = """
model: {width: 8, hidden: 20, encoder_layers: %d, decoder_layers: 1, moe_every: 1, num_experts: 8}
train: {steps: 4, checkpoint_every: 1, keep_checkpoints: 4, eval_every: 0}
decode: {max_length: 2}
"""
_TEXT = "train: 'train.{lang}', dev: 'dev.{lang}', test: 'test.{lang}', vocab: {size: 340}"
_FILES = {
    "multi30k": f"extends: tiny{_SHORT % 1}data: {{directions: [de-en, fr-en], {_TEXT}}}",
    "tiny_lm": f"extends: tiny_lm{_SHORT % 0}",
    "my.yaml": "extends: multi30k",
    "news.yaml": "data: {directions: [de-en], train: 'dev.{lang}'}\ntrain: {steps: 2}",
}
_SHORT_TINY = """
extends: tiny
model: {width: 8, hidden: 20, encoder_layers: 1, decoder_layers: 1, moe_every: 1}
train: {steps: 20, eval_sentences: 4}
decode: {max_length: 4}
"""
_SMALLER = {r"--steps=\d+": "--steps=4", r"\b([24])000\b": r"\1", "=8,32": "=32"}
# These need a bucket, an accelerator's compiler or processes of their own.
_ELSEWHERE = re.compile("gs://|--compile|--cpu_devices|--config=(nllb|paper|gpt)")


def code(page, language):
    return [text for kind, text in PAGES[page] if kind == language]


def commands(page):
    """The arguments of each, up to any redirection."""
    text = "\n".join(code(page, "sh")).replace("\\\n", " ").replace(",\n ", ",").replace("$id", "0")
    for line in re.findall(r"gshard-moe (.*)", text):
        words = shlex.split(re.split(" [>&]", line)[0], comments=True)
        yield [word for word in words if word != "${text[@]}"]


@pytest.mark.parametrize("page", [page for page in PAGES if list(commands(page))])
def test_every_command_has_its_flags_presets_and_keys(page):
    for name, *arguments in commands(page):
        command, values = importlib.import_module(f"gshard_moe.cli.{name}"), flags.Flags()
        command.define(values)
        flags.parse(values, arguments, getattr(command, "ARGUMENTS", ()))
        preset = values["config"].value if "config" in values else None
        is_preset = preset and not preset.endswith(".yaml")
        assert not is_preset or preset in presets()
        gshard_moe.load_config(preset if is_preset else "tiny", values.set)


@pytest.mark.parametrize("page", [page for page in PAGES if code(page, "yaml")])
def test_every_config_loads(page, tmp_path):
    for text in code(page, "yaml"):
        (tmp_path / "my.yaml").write_text(text)
        gshard_moe.load_config(tmp_path / "my.yaml")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """With the text and the runs that the pages take for granted."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(STORED / "text", folder, dirs_exist_ok=True)
    for name, text in _FILES.items():
        (folder / name).write_text(text)
    (folder / "corpus").mkdir()
    for language in "de", "en":
        text = (folder / f"dev.{language}").read_bytes()
        (folder / f"corpus/train.{language}.gz").write_bytes(gzip.compress(text))
        for name in "a", "news", "crawl":
            (folder / f"{name}.{language}").write_bytes(text)
    runs = {
        "multi30k": [],
        "dense": ["--num_experts=1"],
        "by_target": ["--set=model.routing.by=target_lang", "--set=data.directions=[en-de,en-fr]"],
    }
    for name, changes in runs.items():
        in_process("train", "--config=multi30k", f"--workdir=runs/{name}", *changes, cwd=folder)
    for name in "quickstart", "mine", "e8", "e32":
        shutil.copytree(folder / "runs/multi30k", folder / "runs" / name)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    # The others only repeat these commands, at the size of a measurement or on several devices.
    [
        *("README.md", "data.md", "distillation.md", "evaluation.md", "experts.md"),
        *(
            "fine_tuning.md",
            "language_models.md",
            "public_models.md",
            "routers.md",
            "translating.md",
        ),
    ],
)
def test_the_commands_run(page, workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "copy"))
    if page == "README.md":  # which trains these itself
        shutil.rmtree("runs/e32"), shutil.rmtree("runs/mine")
    for words in commands(page):
        line = shlex.join(words)
        for pattern, smaller in _SMALLER.items():
            line = re.sub(pattern, smaller, line)
        if words[0] == "import":
            from tests.convert.public_models import make

            Path("google-t5").mkdir()
            make("t5", Path("google-t5/t5-small"))
        if not _ELSEWHERE.search(line):
            reads = words[0] == "translate" and "--input" not in line
            in_process(*shlex.split(line), input="vor 12 Tagen\n" if reads else None)
    if page == "language_models.md":
        exec("\n".join(code(page, "python")), {})


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "python.md", "extending.md"])
def test_the_programs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tiny").write_text(_SHORT_TINY)
    exec("\n".join(code(page, "python")), {"__name__": page})
    assert list(Path("runs").glob("*/checkpoints/*/weights"))


@pytest.mark.parametrize(
    "name", sorted({x.name for x in STORED.glob("examples/*.py")} - {"mlflow_tracking.py"})
)
def test_the_examples_are_as_released(name):
    """Today's are tested in use. Once one changes, the released one needs such a test too."""
    today = Path(__file__).parents[2] / "examples" / name
    assert today.read_text() == (STORED / "examples" / name).read_text()
