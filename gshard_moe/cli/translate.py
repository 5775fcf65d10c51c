"""Translate text: one line in, one line out.

Example:
  echo 'vor 12 Tagen' | gshard-moe translate --workdir=runs/quickstart
"""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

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
    flags.text(
        values, "routes", "A file for each token's experts, as a line of JSON per input line."
    )


def run(values: flags.Flags) -> None:
    workdir = flags.required(values, "workdir")
    with running_jax(values):
        _translate(workdir, values)


def _translate(workdir: str, values: flags.Flags) -> None:
    from gshard_moe.cluster.processes import is_leader, on_leader
    from gshard_moe.decoding import Translator

    on_leader(lambda: _check_files(values))
    translator = Translator.load(
        workdir, values.step, mesh=values.mesh, overrides=flags.overrides(values)
    )
    language = translator.check_languages(values.source_lang, values.target_lang)
    request = values.nbest or 1, language, values.source_lang
    chunks, first = _chunks(values), 1
    while (chunk := on_leader(lambda: next(chunks, None))) is not None:
        if values.routes:
            traced = translator.nbest_with_routes(chunk, *request)
            found = [hypotheses for hypotheses, _ in traced]
        else:
            found = translator.nbest(chunk, *request)
        text = "".join(
            f"{number}\t{score:.4f}\t{line}\n" if values.nbest else f"{line}\n"
            for number, hypotheses in enumerate(found, first)
            for line, score in hypotheses
        )
        first += len(chunk)
        if is_leader():
            _write(values.output, text)
            if values.routes:
                _write(values.routes, _routes_text(traced))


def _routes_text(traced: Sequence[tuple[Any, dict[str, Any]]]) -> str:
    lines = (
        {"line": number, "translation": hypotheses[0].text, **routes}
        for number, (hypotheses, routes) in enumerate(traced, 1)
    )
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def _chunks(values: flags.Flags) -> Iterator[list[str]]:
    """All the input at once, to sort it by length; but each line as it is typed."""
    from gshard_moe.data.files.lines import decode_lines, read_lines

    if values.input:
        yield list(read_lines(Path(values.input).expanduser()))
    elif sys.stdin.isatty() and not (values.output or values.routes):
        yield from ([line] for line in decode_lines(sys.stdin.buffer, "stdin"))
    else:
        yield list(decode_lines([sys.stdin.buffer.read()], "stdin"))


def _check_files(values: flags.Flags) -> None:
    from gshard_moe.outputs import output_file

    taken = {}
    if values.input:
        if not (source := Path(values.input).expanduser()).exists():
            raise UserError(f"No file {values.input}; check --input.")
        taken[source.resolve()] = f"the input, {values.input}"
    for name in "output", "routes":
        if given := values[name].value:
            path = output_file(given, f"--{name}").resolve()
            if path in taken and (path.is_file() or not path.exists()):
                raise UserError(f"--{name} would overwrite {taken[path]}. Choose another file.")
            taken[path] = f"the {name}"


def _write(name: str | None, text: str) -> None:
    from gshard_moe.outputs import write_output

    if name:
        write_output(Path(name).expanduser(), text)
    else:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
