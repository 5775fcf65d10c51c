"""Print the log-probability of each given translation, one per line.

Example:
  gshard-moe score --workdir=runs/quickstart --source=corpus.de --target=corpus.en
"""

from typing import Any

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax

_OPTIONS = ("step", "target_lang", "source_lang", "tag", "mesh")


def define(values: flags.Flags) -> None:
    flags.text(values, "workdir", "The run folder.")
    flags.text(values, "step", "latest, best or a number.", "latest")
    flags.text(values, "source", "A text file, with a sentence on each line.")
    flags.text(values, "target", "A text file, with the translation of each line of the source.")
    flags.define_direction(values)
    flags.define_changes(values)
    flags.define_devices(values)


def run(values: flags.Flags) -> None:
    paths = [flags.required(values, name) for name in ("workdir", "source", "target")]
    options: dict[str, Any] = {name: values[name].value for name in _OPTIONS}
    with running_jax(values):
        for scores in gshard_moe.score_files(*paths, overrides=values.set, **options):
            print("\n".join(f"{score:.4f}" for score in scores), flush=True)
