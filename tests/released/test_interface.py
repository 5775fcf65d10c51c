"""Whatever the release offered is still there. Additions pass."""

import json

import pytest

from gshard_moe.config import load_config
from tests.released.interface import flags, parameters
from tests.released.observe import STORED

RELEASED = json.loads((STORED / "interface.json").read_text())


def broken_calls(old, new):
    """Why a call that suited the parameters `old` may not suit `new`."""

    def names(parameters, *kinds):
        return [name for name, kind, _ in parameters if kind in kinds]

    by_position = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"
    by_keyword = "POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"
    before = names(old, *by_position)
    if names(new, *by_position)[: len(before)] != before:
        yield f"the first arguments are no longer {before}"
    for name in set(names(old, *by_keyword)) - set(names(new, *by_keyword)):
        yield f"{name} is no longer a keyword"
    for kind in ("VAR_POSITIONAL", "VAR_KEYWORD"):
        if names(old, kind) and not names(new, kind):
            yield f"{names(old, kind)[0]} is gone"
    old_defaults = {name: default for name, _, default in old}
    for name, kind, default in new:
        if name not in old_defaults and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and has no default"
        if old_defaults.get(name) not in (None, default):
            yield f"{name} no longer defaults to {old_defaults[name]}"


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_takes_its_arguments(name):
    assert list(broken_calls(RELEASED["names"][name], parameters(name))) == []


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_has_its_flags(command):
    assert set(RELEASED["flags"][command]) - set(flags(command)) == set()


def test_the_presets_load():
    for name in RELEASED["presets"]:
        load_config(name)


def test_config_keys_take_their_values(tmp_path):
    (empty := tmp_path / "empty.yaml").touch()
    for setting in RELEASED["settings"]:
        load_config(empty, [setting])
