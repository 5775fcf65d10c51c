"""From YAML files, presets and `KEY=VALUE` overrides to a checked `Config`, and back."""

import functools
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath
from ruamel.yaml import YAML

from gshard_moe import migration
from gshard_moe.config.data import dataset_kind
from gshard_moe.config.parsing import MOST_BYTES, parse_yaml
from gshard_moe.config.run import BUDGETS, PROMPT, Config, names
from gshard_moe.errors import UserError, suggest
from gshard_moe.storage.paths import PathName, as_path

Tree = dict[str, Any]

_KEYS = [key for key, _ in Config().leaves()]
_SPLITS = ("train", "dev", "test")
# A wheel carries the presets inside the package; a checkout has them at its top.
_PRESETS = Path(__file__).parent / "presets"
if not _PRESETS.is_dir():
    _PRESETS = Path(__file__).parents[2] / "configs"


class _Layer(NamedTuple):
    tree: Tree
    is_own: bool  # the user's, and not a preset's or a stored run's


def presets() -> list[str]:
    return sorted(
        path.relative_to(_PRESETS).with_suffix("").as_posix() for path in _PRESETS.rglob("*.yaml")
    )


def load_config(name: PathName, overrides: Sequence[str] = ()) -> Config:
    """Reads a YAML file or a preset, then applies overrides such as `model.width=256`."""
    return load_over({}, name, overrides)


def load_over(base: Tree, name: PathName | None, overrides: Sequence[str]) -> Config:
    """Like `load_config`, with `base` in the place of the defaults."""
    layers = _read(os.fspath(name), os.getcwd(), ()) if name else []
    layers.append(_Layer(_parsed(overrides), True))
    tree = functools.reduce(_inherit, [layer.tree for layer in layers], base)
    own = functools.reduce(_merge, [layer.tree for layer in layers if layer.is_own])
    return Config.of(tree, [key for key in _KEYS if not names(own, key)])


def with_overrides(config: Config, overrides: Sequence[str]) -> Config:
    own = _parsed(overrides)
    tree = _inherit(config.model_dump(mode="json", exclude_unset=True), own)
    return Config.of(tree, [k for k in _KEYS if not (config.is_chosen(k) or names(own, k))])


def read_tree(path: epath.Path) -> Tree:
    """The keys of one file, with its relative paths made absolute."""
    with path.open("rb") as file:
        tree = parse_yaml(file.read(MOST_BYTES + 1), os.fspath(path)) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold a mapping of keys, such as 'extends: tiny'.")
    return _anchor(migration.config(tree), os.fspath(path.parent))


def to_yaml(config: Config, brief: bool = False) -> str:
    """Every key with its value, so that a stored run does not depend on today's defaults.

    A `brief` one is for people to edit, and leaves out the defaults and what a run fills in.
    """
    filled = {"plans"} if config.train.budget == "steps" else {"plans", "steps"}
    options: dict[str, Any] = {"exclude_defaults": True, "exclude": {"train": filled}}
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump(config.model_dump(mode="json", **(options if brief else {})), text)
    return text.getvalue()


def _read(name: str, folder: str, children: tuple[str, ...]) -> list[_Layer]:
    """The file, after those that it extends."""
    path = as_path(_absolute(name, folder))
    is_preset = False
    # A user's `tiny.yaml` may extend the preset of the same name.
    if os.fspath(path) in children or not path.exists() or path.is_dir():
        if name.removesuffix(".yaml") in presets():
            path = as_path(_PRESETS / f"{name.removesuffix('.yaml')}.yaml")
            is_preset = True
        elif os.fspath(path) not in children:
            raise UserError(f"No config file or preset '{name}'. {suggest(name, presets())}")
    if os.fspath(path) in children:
        raise UserError(f"{path} extends itself: {' > '.join(children)}. Remove one 'extends'.")
    tree = read_tree(path)
    parent = tree.pop("extends", None)
    if not isinstance(parent, str | None):
        raise UserError(f"'extends' in {path} must name one preset or file.")
    base = _read(parent, os.fspath(path.parent), (*children, os.fspath(path))) if parent else []
    return [*base, _Layer(tree, is_own=not (is_preset or migration.is_written_by_us(tree)))]


def _parsed(overrides: Sequence[str]) -> Tree:
    listed = [overrides] if isinstance(overrides, str) else overrides
    tree: Tree = functools.reduce(_with_one_budget, map(_parse_override, listed), {})
    return _anchor(tree, os.getcwd())


def _parse_override(override: str) -> Tree:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"--set takes KEY=VALUE, as in model.width=256; got '{override}'.")
    # Only lists, mappings and literals are YAML: a path may hold ' #' or start with '{pair}'.
    is_yaml = re.fullmatch(r"\[.*\]|\{(.*:.*)?\}|[\w.+-]*|'.*'|\".*\"", text.strip(), re.DOTALL)
    if key.strip() == PROMPT and not re.fullmatch(r"null|'.*'|\".*\"", text.strip(), re.DOTALL):
        is_yaml, text = None, text.replace(r"\n", "\n")
    value: Any = parse_yaml(text, f"The value of --set {key}") if is_yaml else text
    for part in reversed(key.strip().split(".")):
        value = {part: value}
    return value


def _merge(base: Tree, changes: Tree) -> Tree:
    merged = dict(base)
    for key, value in changes.items():
        both_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_mappings else value
    return merged


def _inherit(parent: Tree, child: Tree) -> Tree:
    """Merges, except that sources are replaced whole and a new corpus starts afresh."""
    own, inherited = child.get("data"), parent.get("data")
    if isinstance(own, dict) and isinstance(inherited, dict):
        dropped = (*_SPLITS, "checksums", "prepared") if "train" in own else own.keys() & _SPLITS
        parent = parent | {"data": {k: v for k, v in inherited.items() if k not in dropped}}
    return _with_one_budget(parent, child)


def _with_one_budget(parent: Tree, child: Tree) -> Tree:
    """Merges, except that a budget of steps, time or epochs replaces any other."""
    own, inherited = child.get("train"), parent.get("train")
    if not isinstance(own, dict) or "plans" in own:  # a run's own config also has its steps
        return _merge(parent, child)
    given = [name for name in BUDGETS if own.get(name) is not None]
    if len(given) > 1:
        raise UserError(f"A run has one budget. Keep train.{given[0]} or train.{given[1]}.")
    if given and isinstance(inherited, dict):
        parent = parent | {"train": {k: v for k, v in inherited.items() if k not in BUDGETS}}
    return _merge(parent, child)


def _anchor(tree: Tree, folder: str) -> Tree:
    """Makes relative paths start at `folder`. Wrong types pass through, for the schema to name."""

    def visit(value: Any, keys: tuple[str, ...] | None) -> Any:
        if isinstance(value, list):
            return [visit(item, keys) for item in value]
        if isinstance(value, dict):
            return {k: visit(v, None) if not keys or k in keys else v for k, v in value.items()}
        return _absolute(value, folder) if isinstance(value, str) and value else value

    if not isinstance(tree.get("data"), dict):
        return tree
    path_keys = dict.fromkeys(_SPLITS, ("path", "files", "references", "data_dir"))
    path_keys_of_data = {**path_keys, "prepared": (), "vocab": ("model", "target_model")}
    data = {
        key: visit(value, path_keys_of_data[key]) if key in path_keys_of_data else value
        for key, value in tree["data"].items()
    }
    return tree | {"data": data}


def _absolute(path: str, folder: str) -> str:
    if dataset_kind(path) or "://" in path:
        return path
    joined = os.path.join(folder, os.path.expanduser(path))
    return joined if "://" in joined else os.path.normpath(joined)
