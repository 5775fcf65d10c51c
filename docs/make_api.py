"""Writes api.md from the docstrings of the names below: `python docs/make_api.py`."""

import importlib
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")

# Functions come first. A class names the members to show, and its own name is its constructor.
_NAMES = {
    "gshard_moe": """
        load_config load_run_config train evaluate watch compare translate_file score_files serve
        check clean prepare run_sweep scale distill resize import_model export write_report
        report_data plan diagnose load_plugin register_router register_objective register_reader
        register_metric
        Translator:load,translate,nbest,score
        Generator:load,generate
        Trainer:Trainer,train_step,start_step,metrics,log,save,validate,close
        TrainedModel:load,module
        SourceFile:lines,open,bad_row
        UserError RunError Stopped
    """,
    "gshard_moe.routing": """
        assign_slots
        Router:Router,__call__,shared_weight
        TopK RouterSpec Tokens Routing
    """,
    "gshard_moe.training": "Objective:Objective,__call__,load_frozen,first_weights Outcome Term",
    "gshard_moe.layers": "MoE:MoE,__call__,rebalance",
    "gshard_moe.sharding": "make_mesh replicate split shard mesh_split constrain manual use_layout",
}
_INTRODUCTION = """# API reference

[The Python interface](python.md) and [Extending](extending.md) show these names in use. A suffix
such as `_GSM` gives a shape: G groups, S tokens per group, K choices per token, E experts, B rows
and M the model width."""


def page() -> str:
    parts = [_INTRODUCTION]
    for package, entries in _NAMES.items():
        parts.append(f"## {package}")
        for entry in entries.split():
            name, _, members = entry.partition(":")
            value = getattr(importlib.import_module(package), name)
            parts += _entry(name, value, members.split(",") if members else [])
    return "\n\n".join(parts) + "\n"


def _entry(name: str, value: Any, members: Sequence[str]) -> Iterator[str]:
    if not inspect.isclass(value):
        yield _block(name, value)
        return
    yield f"### {name}"
    if fields := getattr(value, "_fields", None):
        yield f"A named tuple of {', '.join(f'`{field}`' for field in fields)}."
    yield _prose(value.__doc__)
    for member in members:
        if member == name:
            yield _block(name, value.__init__)
        else:
            yield _block(f"{name}.{member}", getattr(value, member))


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
