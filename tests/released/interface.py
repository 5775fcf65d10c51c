"""Reading the public interface, in the same way for the release and for today's code."""

import inspect
import pkgutil
import re

from tests.released.observe import output


def parameters(name):
    """Of what `package:name.member` names, each as [name, kind, the default's repr or None]."""
    found = pkgutil.resolve_name(name)
    if inspect.isclass(found) and inspect.isfunction(found.__init__) and not _has_fields(found):
        found = found.__init__  # the metaclass of NNX modules hides their signature
    if not (inspect.isroutine(found) or _has_fields(found)):
        return []
    return [
        [p.name, p.kind.name, _default(p)]
        for p in inspect.signature(found).parameters.values()
        if p.name != "self"
    ]


def flags(command):
    return re.findall(r"^  --(\w+)", output(command, "--help"), re.MULTILINE)


def _default(parameter):
    if parameter.default is parameter.empty:
        return None
    # A section's repr grows with its keys, which are pinned one by one.
    is_section = hasattr(type(parameter.default), "model_fields")
    return type(parameter.default).__name__ if is_section else repr(parameter.default)


def _has_fields(value):
    return hasattr(value, "_fields") or hasattr(value, "model_fields")
