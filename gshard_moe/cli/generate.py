"""Sample text from a language model.

Example:
  gshard-moe generate --workdir=runs/tiny_lm --prompt='Monday,' --samples=3 --top_p=0.9
"""

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax
from gshard_moe.cli.terminal import printable


def define(values: flags.Flags) -> None:
    flags.text(values, "workdir", "The run folder.")
    flags.text(values, "prompt", "The text to continue. By default, none.", "")
    flags.number(values, "samples", "How many lines to print. By default, one.")
    flags.number(values, "max_length", "Most tokens to add. By default, up to data.row_length.")
    flags.define_sampling(values)
    flags.define_precision(values)
    flags.text(values, "lang", "Needed if the model has several languages.")
    flags.text(values, "step", "latest, best or a number.", "latest")
    flags.define_changes(values)
    flags.define_devices(values)


def run(values: flags.Flags) -> None:
    workdir = flags.required(values, "workdir")
    options = {"mesh": values.mesh, "overrides": flags.overrides(values)}
    with running_jax(values):
        generator = gshard_moe.Generator.load(workdir, values.step, **options)
        lines = generator.generate(values.prompt, samples=values.samples or 1, lang=values.lang)
        print(*map(printable, lines), sep="\n")
