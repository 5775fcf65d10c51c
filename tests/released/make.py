"""Makes the stored folder with the released code: `python -m tests.released.make`.

It is here to show where the folder came from. Never run it to make a failing test pass.
"""

import importlib
import itertools
import json
import os
import pkgutil
import random
import shutil
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

import gshard_moe
from tests.commands import settings
from tests.released import interface
from tests.released.observe import ACTIONS, RELEASE, STORED, observe, output

ROOT = Path(__file__).parents[2]

COMMON = (
    "model={width: 8, hidden: 20, num_experts: 4, routing: {group_size: 48}}",
    "data={train: 'text/train.{lang}', dev: 'text/dev.{lang}', test: 'text/test.{lang}'}",
    "data={vocab: {size: 380}, row_length: 48, batch_rows: 16}",
    "train={steps: 300, log_every: 100, eval_every: 300, keep_checkpoints: 1}",
)
# Between them, the runs hold every kind of weight.
RUNS = {
    "adamw": ["data.directions=[de-en, fr-en]"],
    "muon": [
        "train.optimizer={name: muon, weight_decay: 0.01, expert_rate: 0.5}",
        "data={directions: [en-de, en-fr], vocab: {size: 350, target_size: 380}}",
        "model={activation: swiglu, shared_experts: 1, expert_hidden: 12, encoder_layers: 1}",
        "model.routing={balance: bias, capacity_factor: null}",
    ],
    "adafactor": [
        "train={optimizer: {name: adafactor, learning_rate: 0.03}, microbatches: 2}",
        "data.directions=[en]",
        "model={encoder_layers: 0, decoder_layers: 5, remat: true}",
    ],
    "dense": [
        "data.directions=[de-en]",
        "model={num_experts: 1, encoder_layers: 1, decoder_layers: 1, moe_every: 1}",
        "train.keep_checkpoints=2",
    ],
}

LANGUAGES = ("en", "de", "fr")
SUBJECTS = [
    ("the dog", "der Hund", "le chien"),
    ("the cat", "die Katze", "le chat"),
    ("the child", "das Kind", "l'enfant"),
    ("a woman", "eine Frau", "une femme"),
    ("a man", "ein Mann", "un homme"),
]
VERBS = [("sees", "sieht", "voit"), ("seeks", "sucht", "cherche"), ("has", "hat", "a")]
NUMBERS = [("two", "zwei", "deux"), ("five", "fünf", "cinq"), ("ten", "zehn", "dix")]
OBJECTS = [
    ("apples", "Äpfel", "pommes"),
    ("books", "Bücher", "livres"),
    ("keys", "Schlüssel", "clés"),
    ("balls today", "Bälle heute", "balles aujourd'hui"),
]

# What the docs and the example use, beyond the packages' `__all__`.
DOCUMENTED = (
    "gshard_moe:Generator.generate",
    "gshard_moe:Generator.load",
    "gshard_moe:Translator.load",
    "gshard_moe:Translator.nbest",
    "gshard_moe:Translator.translate",
    "gshard_moe.cli:main",
    "gshard_moe.errors:UserError",
    "gshard_moe.layers:MoE.__call__",
    "gshard_moe.layers:MoE.rebalance",
    "gshard_moe.routing:RouterStats.balance_loss",
    "gshard_moe.routing:RouterStats.dropped_fraction",
    "gshard_moe.routing:RouterStats.z_loss",
)


def write_text():
    rows = list(itertools.product(SUBJECTS, VERBS, NUMBERS, OBJECTS))
    random.Random(0).shuffle(rows)
    Path("text").mkdir()
    for split, own in {"test": rows[:8], "dev": rows[8:16], "train": rows[16:]}.items():
        for i, language in enumerate(LANGUAGES):
            lines = (" ".join(words[i] for words in row) + "\n" for row in own)
            Path("text", f"{split}.{language}").write_text("".join(lines), "utf-8")


def write_runs():
    write_text()
    for name, own in RUNS.items():
        output("train", "--config=tiny", f"--workdir={name}", *settings(*COMMON, *own))
    output("export", "--workdir=dense", "--output=export", "--average_last=2")
    runs = ("adamw", "muon", "adafactor", "export")
    shutil.rmtree(STORED, ignore_errors=True)
    for name in (*runs, "text"):
        shutil.copytree(name, STORED / name)
    # The only edit: absolute paths become relative to the run folder.
    for name in ("config.yaml", "run.json", "commit_success.txt"):
        for path in STORED.rglob(name):
            path.write_text(path.read_text().replace(os.getcwd(), ".."))
    return runs


def public_names():
    modules = pkgutil.iter_modules(gshard_moe.__path__, "gshard_moe.")
    packages = [module.name for module in modules if module.ispkg]
    for package in ("gshard_moe", *packages):
        for name in getattr(importlib.import_module(package), "__all__", ()):
            yield f"{package}:{name}"
    yield from DOCUMENTED


def choices(annotation):
    if annotation is bool:
        return [False, True]
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return list(parts)
    return [choice for part in parts for choice in choices(part)]


def config_settings(section, prefix=""):
    """Every key, with its default and each of its other choices."""
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if hasattr(type(value), "model_fields"):
            yield from config_settings(value, f"{prefix}{name}.")
            continue
        others = [choice for choice in choices(field.annotation) if choice != value]
        if isinstance(value, dict):  # the choices are for its entries, one a language
            others = [{"en": choice} for choice in others]
        yield from (f"{prefix}{name}={json.dumps(choice)}" for choice in (value, *others))


def describe_interface():
    from gshard_moe.cli import COMMANDS
    from gshard_moe.config import Config, Source
    from gshard_moe.config.layouts import LAYOUTS
    from gshard_moe.config.loading import presets

    formats = choices(Source.model_fields["format"].annotation)
    return {
        "names": {name: interface.parameters(name) for name in public_names()},
        "flags": {command: interface.flags(command) for command in COMMANDS},
        "presets": presets(),
        "settings": [
            *config_settings(Config()),
            *(f"data.train={{path: corpus, format: {name}}}" for name in formats),
            *(f"sharding.layout={layout}" for layout in LAYOUTS),
            *(f"sharding.rules.{axis}=[]" for axis in LAYOUTS["gshard"].rules),
        ],
    }


def write_json(name, tree):
    """Two levels deep, with one entry a line, so that the file can be read and searched."""

    def lines(value, depth):
        if depth == 2:
            return json.dumps(value, ensure_ascii=False)
        indent = "\n" + "  " * (depth + 1)
        if isinstance(value, list):
            return json.dumps(value, indent=2).replace("\n", indent[:-2])
        entries = (f'{indent}"{key}": {lines(item, depth + 1)}' for key, item in value.items())
        return "{" + ",".join(entries) + indent[:-2] + "}"

    (STORED / name).write_text(lines(tree, 0) + "\n", "utf-8")


def make(release):
    assert Path(gshard_moe.__file__).is_relative_to(release), gshard_moe.__file__
    runs = write_runs()
    write_json("results.json", {run: {a: observe(run, a) for a in ACTIONS} for run in runs})
    write_json("interface.json", describe_interface())


def start_with_release():
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(scratch, "release")
        release.mkdir()
        archive = ["git", "archive", RELEASE, "gshard_moe", "configs"]
        tar = subprocess.check_output(archive, cwd=ROOT)
        subprocess.run(["tar", "-x"], input=tar, cwd=release, check=True)
        env = os.environ | {
            "PYTHONPATH": f"{release}{os.pathsep}{ROOT}",
            "GSHARD_MOE_CACHE": str(Path(scratch, "cache")),
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": "1",
        }
        again = [sys.executable, "-m", "tests.released.make", release]
        subprocess.run(again, cwd=scratch, env=env, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        make(Path(sys.argv[1]))
    else:
        start_with_release()
