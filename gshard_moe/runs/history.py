"""`history.jsonl`: a line for each start of a run, which later starts never change."""

import datetime
import importlib.metadata
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from gshard_moe.config import Config
from gshard_moe.config.loading import upgraded
from gshard_moe.errors import UserError
from gshard_moe.runs import json_lines
from gshard_moe.runs.json_lines import Line

_NAME = "history.jsonl"
_LIBRARIES = (
    *("gshard-moe", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint"),
    *("sentencepiece", "sacrebleu"),
)


def read_history(folder: epath.Path) -> list[Line]:
    def is_sound(line: Line) -> bool:
        kinds = {"from_step": int, "config": dict, "changed": dict, "sources": list}
        has_keys = all(isinstance(line.get(key), kind) for key, kind in kinds.items())
        return has_keys and _is_config(line["config"])

    lines = json_lines.read(folder / _NAME, is_sound)
    return [line | {"config": upgraded(line["config"])} for line in lines]


def _is_config(tree: Mapping[str, Any]) -> bool:
    try:
        Config.checked(tree)
    except UserError:
        return False
    return True


def has_history(folder: epath.Path) -> bool:
    return (folder / _NAME).exists()


def append_history(folder: epath.Path, line: Line) -> None:
    json_lines.append(folder / _NAME, [json_lines.encode(line)])


def start_line(config: Config, before: Config | None, facts: Mapping[str, Any]) -> Line:
    """`facts` has what is known only to the command that starts the run."""
    old, new = flattened(before or config), flattened(config)
    return {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": "train",
        "from_step": 0,
        "to_step": config.train.steps,
        "changed": {key: [old[key], new[key]] for key in new if old[key] != new[key]},
        "sources": [],
        "versions": versions(),
        "devices": {"kind": jax.devices()[0].device_kind, "count": jax.device_count()},
        **facts,
        "config": config.model_dump(mode="json"),
    }


def inferred_line(config: Config, info: Mapping[str, Any]) -> Line:
    """For a run of the first release, whose folder describes only its latest start."""
    trained = "mesh" in info
    unknown = dict.fromkeys(("time", "devices", "versions"))
    known = {key: info[key] for key in ("versions", "mesh", "processes", "origin") if key in info}
    command = "train" if trained else info.get("origin", {}).get("command")
    steps = config.train.steps if trained else 0
    facts = {**unknown, **known, "command": command, "to_step": steps, "inferred": True}
    return start_line(config, None, facts)


def flattened(config: Config) -> dict[str, Any]:
    """Each dotted key with its value as JSON."""
    tree = config.model_dump(mode="json")

    def value(key: str) -> Any:
        found = tree
        for part in key.split("."):
            found = found[part]
        return found

    return {key: value(key) for key, _ in config.leaves()}


def versions() -> dict[str, str | None]:
    def version(name: str) -> str | None:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:  # run from a checkout
            return None

    return {name: version(name) for name in _LIBRARIES}
