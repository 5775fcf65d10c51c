"""Serve a model over HTTP, with LibreTranslate's API and a page to try it.

Any --host but 127.0.0.1 needs an API key, from GSHARD_MOE_API_KEY or --api_key_file.

Example:
  gshard-moe serve --workdir=runs/quickstart --port=5000
"""

from typing import Any

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax

_OPTIONS = ("host", "api_key_file", "step", "glossary", "ensemble", "mesh")


def define(values: flags.Flags) -> None:
    flags.define_decoding(values)
    flags.text(values, "step", "latest, best or a number.", "latest")
    flags.text(values, "host", "The address to listen on.", "127.0.0.1")
    flags.number(values, "port", "By default 5000. With 0, any free one.", least=0)
    flags.text(values, "api_key_file", "A file with the key that clients must give.")
    flags.define_additions(values)


def run(values: flags.Flags) -> None:
    workdir = flags.required(values, "workdir")
    options: dict[str, Any] = {name: values[name].value for name in _OPTIONS}
    port = 5000 if values.port is None else values.port
    with running_jax(values):
        gshard_moe.serve(workdir, port, overrides=flags.overrides(values), **options)
