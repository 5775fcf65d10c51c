"""Sample text from a language model.

Example:
  gshard-moe generate --workdir=runs/tiny_lm --prompt='Monday,' --samples=3 --top_p=0.9
"""

from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax
from gshard_moe.cli.terminal import printable

_OPTIONS = ("samples", "temperature", "top_p", "max_length", "seed", "lang")


def define(values: flags.Flags) -> None:
    flags.text(values, "workdir", "The run folder.")
    flags.text(values, "prompt", "The text to continue. By default, none.", "")
    flags.number(values, "samples", "How many lines to print. By default, one.")
    flags.real(values, "temperature", "Divides the logits; 0 is greedy. By default, 1.")
    flags.real(values, "top_p", "Draw from the likeliest tokens that hold this share of the mass.")
    flags.number(values, "max_length", "Most tokens to add. By default, up to data.row_length.")
    flags.number(values, "seed", "The same seed gives the same text. By default, 0.", least=0)
    flags.text(values, "lang", "Needed if the model has several languages.")
    flags.text(values, "step", "latest, best or a number.", "latest")
    flags.define_changes(values)
    flags.define_devices(values)


def run(values: flags.Flags) -> None:
    workdir = flags.required(values, "workdir")
    options = {
        k: v for k, v in values.flag_values_dict().items() if k in _OPTIONS and v is not None
    }
    with running_jax(values):
        from gshard_moe.decoding import Generator

        generator = Generator.load(workdir, values.step, mesh=values.mesh, overrides=values.set)
        print(*map(printable, generator.generate(values.prompt, **options)), sep="\n")
