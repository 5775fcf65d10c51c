"""A small corpus in three shards a direction, and what training would read of it."""

import random

import numpy as np

import gshard_moe
from gshard_moe.data.prepared.folder import with_prepared
from tests.data.samples import text
from tests.stored import training_rows

WORDS = {
    "de": "Hund Katze läuft schläft heute morgen schnell gern ein der im Garten",
    "fr": "chien chat court dort maintenant demain vite volontiers un le au jardin",
    "en": "dog cat runs sleeps today tomorrow quickly gladly a the in garden",
}
CONFIG = """
extends: tiny
model: {width: 16, hidden: 16, encoder_layers: 1, decoder_layers: 1, moe_every: 1, dtype: float32}
data:
  directions: [xx-en]
  train: text/train.{pair}.*.{lang}
  dev: text/dev.{pair}.{lang}
  test: text/test.{pair}.{lang}
  vocab: {size: 400}
  batch_rows: 8
train: {steps: 6, log_every: 1, eval_every: 0, optimizer: {schedule: rsqrt}}
decode: {max_length: 2}
"""


def write_pairs(stem, source, count, target="en"):
    """`stem` is a path without the language. Its name decides the sentences."""
    rng = random.Random(stem.name)
    meanings = [rng.choices(range(12), k=rng.randrange(6, 10)) for _ in range(count)]
    stem.parent.mkdir(exist_ok=True)
    for language in source, target:
        words = WORDS[language].split()
        lines = (" ".join(words[i] for i in meaning) + "." for meaning in meanings)
        stem.with_name(f"{stem.name}.{language}").write_text(text(lines))


def write_corpus(folder):
    for source, count in {"de": 300, "fr": 60}.items():
        for shard in "abc":
            write_pairs(folder / f"text/train.{source}-en.{shard}", source, count)
        for split in "dev", "test":
            write_pairs(folder / f"text/{split}.{source}-en", source, 3)
    (folder / "my.yaml").write_text(CONFIG)


def config(*overrides):
    return gshard_moe.load_config("my.yaml", overrides)


def rows_of(*overrides):
    return training_rows(with_prepared(config(*overrides), False))


def first_rows(*overrides, count=600):
    """By default, more than the corpus has."""
    return rows_of(*overrides).load(np.arange(count))


def files(folder, pattern="**/*"):
    paths = filter(lambda path: path.is_file(), folder.glob(pattern))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
