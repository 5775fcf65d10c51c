"""Translate text: one line in, one line out.

A terminal or an open pipe is answered line by line. With --output, the same command resumes after
a kill.

Example:
  echo 'vor 12 Tagen' | gshard-moe translate --workdir=runs/quickstart
"""

import atexit
import gc
from typing import Any

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax

_OPTIONS = (
    *("step", "target_lang", "source_lang", "tag", "pivot", "nbest", "routes"),
    *("glossary", "ensemble", "mesh"),
)


def define(values: flags.Flags) -> None:
    flags.define_decoding(values)
    flags.text(values, "step", "latest, best or a number.", "latest")
    flags.text(values, "input", "A text file. By default, standard input.")
    flags.text(values, "output", "Where to write. By default, standard output.")
    flags.define_direction(values)
    flags.define_additions(values)
    flags.text(values, "pivot", "A language to translate through, such as en.")
    flags.number(values, "nbest", "Print this many translations, as LINE <tab> SCORE <tab> TEXT.")
    flags.text(
        values, "routes", "A file for each token's experts, as a line of JSON per input line."
    )
    help = "Translate each sentence by itself. --nosplit_sentences keeps lines whole."
    flags.switch(values, "split_sentences", help, True)
    flags.switch(values, "keep_symbols", "Copy a line that has no letters.", True)
    flags.switch(values, "verbatim", "Give the model tags, capitals and all else as they stand.")
    flags.define_sampling(values)


def run(values: flags.Flags) -> None:
    workdir = flags.required(values, "workdir")
    # Imports and tracing make many objects and free few. Collecting them would take a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    options: dict[str, Any] = {name: values[name].value for name in _OPTIONS}
    overrides = flags.overrides(values)
    with running_jax(values):
        gshard_moe.translate_file(
            workdir, values.input, values.output, overrides=overrides, **options
        )
