"""Routers, objectives, readers and metrics by name, and loading the code that registers more.

Configs and run folders only name parts. Code comes from an import, a file or an entry point.
"""

import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import os
import sys
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

import cloudpickle

from gshard_moe.errors import UserError, suggest

ENTRY_POINT_GROUP = "gshard_moe.plugins"

Part = TypeVar("Part", bound=Callable[..., Any])


class Registry(Generic[Part]):
    """The parts of one kind. A part is a class or a function, and its options are keywords."""

    def __init__(self, kind: str, ours_give_way: bool = False) -> None:
        """With `ours_give_way`, a plug-in may take the name of a part that is built in."""
        self._kind, self._ours_give_way = kind, ours_give_way
        self._parts: dict[str, Part] = {}
        self._versions: dict[str, str] = {}

    def register(self, name: str) -> Callable[[Part], Part]:
        """A decorator. A part may replace itself, as when a notebook runs a cell again."""
        if not isinstance(name, str):
            raise UserError(f"Give the {self._kind} a name, as in @register_{self._kind}('mine').")

        def add(part: Part) -> Part:
            owner = _full_name(self._parts.get(name, part))
            if self._ours_give_way and _is_ours(part) and name in self._parts:
                return part
            gives_way = self._ours_give_way and _is_ours(self._parts.get(name))
            if owner != _full_name(part) and not gives_way:
                raise UserError(f"The {self._kind} '{name}' is {owner}. Choose another name.")
            self._parts[name] = part
            self._versions[name] = _source_digest(part)  # now, as its file may be edited later
            return part

        return add

    def names(self) -> list[str]:
        return sorted(self._parts)

    def __contains__(self, name: str) -> bool:
        if name not in self._parts:
            _load_entry_points()
        return name in self._parts

    def __getitem__(self, name: str) -> Part:
        self.require(name)
        return self._parts[name]

    def require(self, name: str) -> None:
        if name not in self:
            raise UserError(
                f"The {self._kind} '{name}' is not registered. If it is a plug-in, give "
                f"--plugin=FILE.py, import it, or install its package. {suggest(name, self._parts)}"
            )

    def version(self, name: str) -> str:
        """Changes with the file or the notebook cell that defines a part, for keys of the cache."""
        self.require(name)
        return self._versions[name]

    def call(self, name: str, *arguments: Any, options: Mapping[str, Any]) -> Any:
        """Calls a part with `arguments`, and with the `options` that a config gives it."""
        return self.bind(name, len(arguments), options)(*arguments)

    def bind(self, name: str, arguments: int, options: Mapping[str, Any]) -> Callable[..., Any]:
        """The part with its `options`, to be called later with so many more `arguments`."""
        part = self[name]
        try:
            _check_call(part, (None,) * arguments, options)
        except TypeError as error:
            raise UserError(f"Bad options for the {self._kind} '{name}': {error}.") from None
        return functools.partial(part, **options)


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Runs a Python file, so that it registers its parts. This is the flag `--plugin`."""
    file = Path(path).expanduser().resolve()
    folder_digest = hashlib.sha256(os.fsencode(file.parent)).hexdigest()[:8]
    name = f"{file.stem}_{folder_digest}"  # so that it hides no installed module
    spec = importlib.util.spec_from_file_location(name, file)
    if not (file.is_file() and spec and spec.loader):
        raise UserError(f"No Python file {path}. A plug-in's name ends in .py.")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    cloudpickle.register_pickle_by_value(sys.modules[name])  # a worker could not import it


@functools.cache
def _load_entry_points() -> None:
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        entry_point.load()


def _check_call(part: Any, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
    if inspect.isclass(part):  # the metaclass of NNX modules hides their signature
        inspect.signature(part.__init__).bind(None, *arguments, **options)
    else:
        inspect.signature(part).bind(*arguments, **options)


def _source_digest(part: Any) -> str:
    try:
        lines, _ = inspect.findsource(part)
    except (OSError, TypeError):  # as under `python -c`
        return uuid.uuid4().hex
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _is_ours(part: object) -> bool:
    return getattr(part, "__module__", "").startswith("gshard_moe.")


def _full_name(part: Any) -> str:
    return f"{part.__module__}.{part.__qualname__}"
