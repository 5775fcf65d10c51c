"""Eole as a peer in training: from raw text to checkpoints, with its fastest settings."""

import ctypes.util
import os
import subprocess
import sys
import venv
from pathlib import Path
from typing import Any

import sentencepiece
import yaml

from gshard_moe.hardware.cpu import fastest_dtype

SETTINGS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
SETTINGS["train"]["training"]["compute_dtype"] = "bf16" if fastest_dtype() == "bfloat16" else "fp32"
PACKAGES = "torch==2.13.0", "eole==0.6.4", "aiohttp"  # Eole imports aiohttp without asking for it


def install(environment: Path) -> None:
    """pip leaves alone what is already there."""
    if not (environment / "bin" / "pip").exists():
        venv.create(environment, with_pip=True)
    command = [environment / "bin" / "pip", "install", "--quiet", *PACKAGES]
    subprocess.run(command, stdout=sys.stderr, check=True)


def allocator() -> dict[str, str]:
    """Variables that spare PyTorch from faulting in its scratch memory at every step."""
    if library := ctypes.util.find_library("tcmalloc_minimal"):
        return {"LD_PRELOAD": library}
    print("Eole is faster with tcmalloc: install libtcmalloc-minimal4.", file=sys.stderr)
    return {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}


class Eole:
    """Reads `train.de`, `train.en` and `val.de` in `text`, and writes only in `folder`."""

    def __init__(self, environment: Path, text: Path, folder: Path) -> None:
        self._program, self._text, self._folder = environment / "bin" / "eole", text, folder
        variables = allocator()
        self.settings = {"packages": PACKAGES, "variables": variables, **SETTINGS}
        self._variables = os.environ | variables
        self._variables["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")
        folder.mkdir()

    def train(self) -> None:
        """The text is split once: Eole's own transform would split it again in every epoch."""
        for language, size in SETTINGS["subwords"].items():
            self._learn_subwords(language, size)
            self._split("train", language)
        files = {
            "src_vocab": "vocabulary.de",
            "tgt_vocab": "vocabulary.en",
            "data": {"corpus": {"path_src": "train.de", "path_tgt": "train.en"}},
        }
        self._run("train", SETTINGS["train"] | files)

    def checkpoints(self) -> list[Path]:
        found = (self._folder / "model").glob("step_*")
        return sorted(found, key=lambda path: int(path.name.removeprefix("step_")))

    def translate(self, checkpoint: Path) -> list[str]:
        self._split("val", "de")
        files = {"model_path": str(checkpoint), "src": "val.de", "output": "val.en"}
        self._run("predict", SETTINGS["predict"] | files)
        lines = (self._folder / "val.en").read_text("utf-8").splitlines()
        return self._subwords("en").decode([line.split() for line in lines])

    def _learn_subwords(self, language: str, size: int) -> None:
        """The pieces are the vocabulary, which saves starting `eole build_vocab`."""
        sentencepiece.SentencePieceTrainer.train(
            input=self._text / f"train.{language}",
            model_prefix=self._folder / language,
            model_type="bpe",
            vocab_size=size,
            character_coverage=1.0,
            minloglevel=2,
        )
        # Eole has four special tokens to SentencePiece's three, so the rarest character goes.
        pieces = self._subwords(language).id_to_piece(list(range(3, size - 1)))
        (self._folder / f"vocabulary.{language}").write_text("\n".join(pieces) + "\n", "utf-8")

    def _subwords(self, language: str) -> sentencepiece.SentencePieceProcessor:
        return sentencepiece.SentencePieceProcessor(str(self._folder / f"{language}.model"))

    def _split(self, split: str, language: str) -> None:
        name = f"{split}.{language}"
        lines = (self._text / name).read_text("utf-8").splitlines()
        rows = self._subwords(language).encode(lines, out_type=str)
        (self._folder / name).write_text("".join(" ".join(row) + "\n" for row in rows), "utf-8")

    def _run(self, verb: str, config: dict[str, Any]) -> None:
        (self._folder / "config.yaml").write_text(yaml.safe_dump(config))
        command = [self._program, verb, "--config=config.yaml"]
        subprocess.run(
            command, cwd=self._folder, env=self._variables, stdout=sys.stderr, check=True
        )
