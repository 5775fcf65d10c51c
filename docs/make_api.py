"""Writes api.md from the public names' docstrings: `python docs/make_api.py`."""

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")

_PACKAGES = ("", ".routing", ".training", ".layers", ".models", ".sharding", ".decoding")
_INTRODUCTION = """# API reference

These are the public names, with their docstrings. [The Python interface](python.md) and
[Extending](extending.md) show them in use. The classes in `gshard_moe.config` have the keys in
[Configuration](configuration.md) as their fields. A suffix such as `_GSM` gives a shape."""


def page() -> str:
    parts, seen = [_INTRODUCTION], []
    for suffix in _PACKAGES:
        package = importlib.import_module(f"gshard_moe{suffix}")
        parts.append(f"## {package.__name__}")
        for name in package.__all__:
            value = getattr(package, name)
            if value not in seen and (inspect.isfunction(value) or _is_our_class(value)):
                seen.append(value)
                parts += _entry(name, value)
    return "\n\n".join(parts) + "\n"


def _is_our_class(value: Any) -> bool:
    return inspect.isclass(value) and value.__module__.startswith("gshard_moe")


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if inspect.isfunction(value):
        yield _block(name, value)
        return
    if fields := getattr(value, "_fields", None):
        yield f"A named tuple of {', '.join(f'`{field}`' for field in fields)}."
    if value.__doc__ and not value.__doc__.startswith(f"{name}("):
        yield _prose(value.__doc__)
    members = {"__init__": None}  # so that it comes first
    for owner in reversed(value.__mro__):
        members |= vars(owner) if _is_our_class(owner) else {}
    for member, found in members.items():
        function = getattr(found, "__func__", found)
        is_ours = inspect.isfunction(function) and _is_written_by_us(function)
        if is_ours and member in ("__init__", "__call__"):
            yield _block(name if member == "__init__" else f"{name}.{member}", function)
        elif is_ours and function.__doc__ and not member.startswith("_"):
            yield _block(f"{name}.{member}", function)


def _is_written_by_us(function: Any) -> bool:
    return (function.__module__ or "").startswith("gshard_moe")


def _block(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    bare = signature.replace(parameters=parameters, return_annotation=signature.empty)
    return f"**`{name}{bare}`**\n\n{_prose(function.__doc__ or '')}".strip()


def _prose(docstring: str) -> str:
    """Examples become code blocks, and `Args:` or `Attributes:` a list."""
    paragraphs = []
    for text in inspect.cleandoc(docstring).split("\n\n"):
        if text.startswith(">>>"):
            text = f"```pycon\n{text}\n```"
        elif text.startswith(("Args:", "Attributes:")):
            arguments = text.replace("\n    ", " ").split("\n  ")[1:]
            text = "\n".join("- `{}`: {}".format(*line.split(": ", 1)) for line in arguments)
        paragraphs.append(text)
    return "\n\n".join(paragraphs)


if __name__ == "__main__":
    PAGE.write_text(page())
