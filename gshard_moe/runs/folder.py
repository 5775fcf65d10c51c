"""The run folder: all that is needed to resume, score or translate, wherever it is moved."""

import importlib.metadata
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gshard_moe.config import Config, Direction, changed_keys, load_config, to_yaml
from gshard_moe.config.paths import PathName, as_path
from gshard_moe.errors import UserError
from gshard_moe.runs.files import write_file, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_LIBRARIES = ("gshard-moe", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "sentencepiece")
_OUR_NAMES = (
    *("run.json", "config.yaml", "checkpoints", "metrics.jsonl", "eval", "report.html"),
    *("vocabulary.json", "sentencepiece.model", "sentencepiece.target.model"),
)
# Keys that fix the shapes or the meaning of what a checkpoint holds.
_FIXED_KEYS = (
    "model.width",
    "model.hidden",
    "model.heads",
    "model.head_size",
    "model.encoder_layers",
    "model.decoder_layers",
    "model.num_experts",
    "model.expert_hidden",
    "model.shared_experts",
    "model.moe_every",
    "model.activation",
    "model.routing.balance",
    "model.routing.languages",
    "data.vocab.size",
    "data.vocab.target_size",
)
_OPTIMIZER_KEY = "train.optimizer.name"


class RunFolder:
    def __init__(self, path: PathName) -> None:
        self.path = as_path(path)
        self.config_path = self.path / "config.yaml"
        self.checkpoints = self.path / "checkpoints"

    def __fspath__(self) -> str:
        return str(self.path)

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
            self.require_same_model(config)
        return config

    def has_trained(self) -> bool:
        return "mesh" in self._info()

    def check(self, config: Config) -> None:
        """Refuses to train `config` here if that would overwrite anything, and lists changes."""
        if self.started():
            self.require_same_model(config)
            for key, (old, new) in changed_keys(self.config(), config).items():
                log.info("Changed since the last start: %s: %s -> %s", key, _show(old), _show(new))
        elif self._is_unfinished_copy():
            raise UserError(f"{self.path} is half written. Repeat the command that began it.")
        else:
            self._check_no_clash()

    def check_new(self) -> None:
        """Refuses a folder in which a new model would overwrite anything."""
        if self.started() or (self._info() and not self._is_unfinished_copy()):
            raise UserError(f"{self.path} already holds a run. Choose a new folder.")
        self._check_no_clash()

    def record_origin(self, origin: Mapping[str, Any]) -> None:
        """Begins a folder whose first weights come from another. `record_start` completes it."""
        self.check_new()
        if self.checkpoints.exists():  # of a try that was cut short
            self.checkpoints.rmtree()
        write_json(self.path / "run.json", {"format_version": FORMAT_VERSION, "origin": origin})

    def record_start(
        self,
        config: Config,
        files: Mapping[str, bytes],
        directions: Mapping[Direction, int],
        **facts: Any,
    ) -> None:
        """Writes `run.json`, with `facts` about this start, then `files` and the config."""
        sizes = {str(direction): size for direction, size in directions.items()}
        info = self._info() | {
            "format_version": FORMAT_VERSION,
            "versions": {name: _version(name) for name in _LIBRARIES},
            **facts,
            "directions": self._info().get("directions", {}) | sizes,
        }
        write_json(self.path / "run.json", info)
        for name, content in files.items():
            write_file(self.path / name, content)
        write_file(self.config_path, to_yaml(config).encode())

    def _is_unfinished_copy(self) -> bool:
        return "origin" in self._info() and not self.has_trained() and not self.started()

    def _check_no_clash(self) -> None:
        for name in () if self._info() else _OUR_NAMES:
            if (self.path / name).exists():
                raise UserError(
                    f"{self.path} is not a run folder, and a run would overwrite its {name}. "
                    "Choose another folder."
                )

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

    def require_same_model(self, config: Config, but: Collection[str] = ()) -> None:
        """Refuses a config that the checkpoints here would not fit, the keys in `but` aside."""
        changes = changed_keys(load_config(self.config_path), config)
        keys = [*_FIXED_KEYS, *[_OPTIMIZER_KEY] * self.has_trained()]
        if fixed := [key for key in keys if key in changes and key not in but]:
            details = "; ".join(f"{k} is {changes[k][0]} there, not {changes[k][1]}" for k in fixed)
            remedy = "use `resize`" if fixed == ["model.num_experts"] else "start a new run"
            raise UserError(
                f"{self.path} holds a different model: {details}. "
                f"Keep those values, or {remedy} with another folder."
            )


def _show(value: Any) -> str:
    return f"[{', '.join(map(str, value))}]" if isinstance(value, tuple) else str(value)


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:  # run from a checkout
        return None
