"""The run folder: all that is needed to resume, score or translate, wherever it is moved."""

import importlib.metadata
import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from gshard_moe.config import Config, Direction, changed_keys, load_config, to_yaml
from gshard_moe.config.paths import as_path
from gshard_moe.errors import UserError
from gshard_moe.runs.files import write_file, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_LIBRARIES = ("gshard-moe", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "sentencepiece")
_OUR_NAMES = ("run.json", "config.yaml", "checkpoints", "metrics.jsonl", "vocabulary.json", "eval")
# Keys that fix the shapes or the meaning of what a checkpoint holds.
_FIXED_KEYS = (
    "model.width",
    "model.hidden",
    "model.head",
    "model.encoder_layers",
    "model.decoder_layers",
    "model.num_experts",
    "model.expert_hidden",
    "model.moe_every",
    "data.vocab.size",
    "data.vocab.target_size",
    "train.optimizer.name",
)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = as_path(path)
        self.config_path = self.path / "config.yaml"
        self.checkpoints = self.path / "checkpoints"

    def started(self) -> bool:
        """Whether a run is here. The config is written last, so then all its files are."""
        return bool(self._info()) and self.config_path.exists()

    def info(self) -> dict[str, Any]:
        """The contents of `run.json`."""
        if not self.started():
            raise UserError(f"{self.path} holds no run. Give the --workdir that `train` wrote.")
        return self._info()

    def directions(self) -> dict[Direction, int]:
        """The directions that were trained, with their numbers of pairs."""
        return {Direction.parse(name): size for name, size in self.info()["directions"].items()}

    def config(self, overrides: Sequence[str] = ()) -> Config:
        """The stored config. Overrides may change anything but the model itself."""
        self.info()
        config = load_config(self.config_path, overrides)
        if overrides:
            self._changes(config)
        return config

    def check(self, config: Config) -> None:
        """Refuses to train `config` here if that would overwrite anything, and lists changes."""
        if self.started():
            for key, (old, new) in self._changes(config).items():
                log.info("Changed since the last start: %s: %s -> %s", key, _show(old), _show(new))
        elif not self._info():
            for name in (*_OUR_NAMES, "sentencepiece.model", "sentencepiece.target.model"):
                if (self.path / name).exists():
                    raise UserError(
                        f"{self.path} is not a run folder, and training would overwrite its "
                        f"{name}. Choose another --workdir."
                    )

    def record_start(
        self,
        config: Config,
        files: Mapping[str, bytes],
        directions: Mapping[Direction, int],
        **facts: Any,
    ) -> None:
        """Writes `run.json`, with `facts` about this start, then `files` and the config."""
        sizes = {str(direction): size for direction, size in directions.items()}
        info = {
            "format_version": FORMAT_VERSION,
            "versions": {name: _version(name) for name in _LIBRARIES},
            **facts,
            "directions": self._info().get("directions", {}) | sizes,
        }
        write_json(self.path / "run.json", info)
        for name, content in files.items():
            write_file(self.path / name, content)
        write_file(self.config_path, to_yaml(config).encode())

    def _info(self) -> dict[str, Any]:
        path = self.path / "run.json"
        if not path.exists():
            return {}
        try:
            info = json.loads(path.read_bytes())
            newer = info["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged, or not from gshard-moe.") from None
        if newer:
            raise UserError(
                f"{self.path} has format version {info['format_version']}, and this gshard-moe "
                f"reads up to {FORMAT_VERSION}. Upgrade gshard-moe."
            )
        return info

    def _changes(self, config: Config) -> dict[str, tuple[Any, Any]]:
        changes = changed_keys(load_config(self.config_path), config)
        if fixed := [key for key in changes if key.startswith(_FIXED_KEYS)]:
            details = "; ".join(f"{k} is {changes[k][0]} there, not {changes[k][1]}" for k in fixed)
            raise UserError(
                f"{self.path} holds a different model: {details}. "
                "Keep those values, or train in another --workdir."
            )
        return changes


def _show(value: Any) -> str:
    return f"[{', '.join(map(str, value))}]" if isinstance(value, tuple) else str(value)


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:  # run from a checkout
        return None
