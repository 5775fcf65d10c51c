"""Translate text: one line in, one line out.

Example:
  echo 'vor 12 Tagen' | gshard-moe translate --workdir=runs/quickstart
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax
from gshard_moe.errors import UserError


def define(values: flags.Flags) -> None:
    flags.define_decoding(values)
    flags.text(values, "step", "latest, best or a number.", "latest")
    flags.text(values, "input", "A text file. By default, standard input.")
    flags.text(values, "output", "Where to write. By default, standard output.")
    flags.text(
        values, "source_lang", "Checked against the model's languages, and told to its router."
    )
    flags.text(values, "target_lang", "Needed if the model has several.")
    flags.number(values, "nbest", "Print this many translations, as LINE <tab> SCORE <tab> TEXT.")


def run(values: flags.Flags) -> None:
    workdir = flags.required(values, "workdir")
    with running_jax(values):
        _translate(workdir, values)


def _translate(workdir: str, values: flags.Flags) -> None:
    from gshard_moe.cluster.processes import is_leader, on_leader
    from gshard_moe.decoding import Translator

    on_leader(lambda: _check_files(values.input, values.output))
    translator = Translator.load(
        workdir, values.step, mesh=values.mesh, overrides=flags.overrides(values)
    )
    language = translator.check_languages(values.source_lang, values.target_lang)
    chunks, number = _chunks(values), 0
    while (chunk := on_leader(lambda: next(chunks, None))) is not None:
        text = []
        for hypotheses in translator.nbest(chunk, values.nbest or 1, language, values.source_lang):
            number += 1
            text += [
                f"{number}\t{score:.4f}\t{line}\n" if values.nbest else f"{line}\n"
                for line, score in hypotheses
            ]
        if is_leader():
            with _open(values.output) as output:
                output.write("".join(text).encode())
                output.flush()


def _chunks(values: flags.Flags) -> Iterator[list[str]]:
    """All the input at once, to sort it by length; but each line as it is typed."""
    from gshard_moe.data.files.lines import decode_lines, read_lines

    if values.input:
        yield list(read_lines(Path(values.input)))
    elif sys.stdin.isatty() and not values.output:
        yield from ([line] for line in decode_lines(sys.stdin.buffer, "stdin"))
    else:
        yield list(decode_lines([sys.stdin.buffer.read()], "stdin"))


def _check_files(source: str | None, target: str | None) -> None:
    if source and not os.path.exists(source):
        raise UserError(f"No file {source}; check --input.")
    if target and (os.path.isdir(target) or not Path(target).parent.is_dir()):
        raise UserError(f"Cannot write {target}; --output must be a file in a folder that exists.")
    if target and not os.access(target if os.path.exists(target) else Path(target).parent, os.W_OK):
        raise UserError(f"Cannot write {target}; choose another --output.")
    if source and target and os.path.isfile(target) and os.path.samefile(source, target):
        raise UserError(f"--output would overwrite the input, {source}. Choose another file.")


def _open(path: str | None) -> contextlib.AbstractContextManager[BinaryIO]:
    return open(path, "wb") if path else contextlib.nullcontext(sys.stdout.buffer)
