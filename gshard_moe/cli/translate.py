"""Translate text: one line in, one line out.

A terminal or an open pipe is answered line by line. With --output, the same command resumes after
a kill.

Example:
  echo 'vor 12 Tagen' | gshard-moe translate --workdir=runs/quickstart
"""

import atexit
import contextlib
import gc
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax
from gshard_moe.errors import UserError

if TYPE_CHECKING:
    from gshard_moe.cli.windows import TextInput
    from gshard_moe.decoding import Translator

_WINDOW_CHARACTERS = 2000  # for each sentence of a batch, which makes some twenty batches


def define(values: flags.Flags) -> None:
    flags.define_decoding(values)
    flags.text(values, "step", "latest, best or a number.", "latest")
    flags.text(values, "input", "A text file. By default, standard input.")
    flags.text(values, "output", "Where to write. By default, standard output.")
    flags.define_direction(values)
    flags.text(values, "pivot", "A language to translate through, such as en.")
    flags.number(values, "nbest", "Print this many translations, as LINE <tab> SCORE <tab> TEXT.")
    flags.text(
        values, "routes", "A file for each token's experts, as a line of JSON per input line."
    )
    help = "Translate each sentence by itself. --nosplit_sentences keeps lines whole."
    flags.switch(values, "split_sentences", help, True)
    flags.switch(values, "keep_symbols", "Copy a line that has no letters.", True)
    flags.switch(values, "verbatim", "Give the model tags, capitals and all else as they stand.")
    flags.number(values, "no_repeat_ngram", "Never write this many tokens in a row twice.", least=0)
    flags.real(values, "repetition_penalty", "Above 1, tokens already written become less likely.")
    flags.real(values, "temperature", "Sample, and do not search. 1 follows the model.")
    flags.number(values, "top_k", "Sample from only this many of the likeliest tokens.")
    flags.number(values, "seed", "Of the samples.", least=0)


def run(values: flags.Flags) -> None:
    workdir = flags.required(values, "workdir")
    # Imports and tracing make many objects and free few. Collecting them would take a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    with running_jax(values), contextlib.ExitStack() as stack:
        _translate(workdir, values, stack)


def _translate(workdir: str, values: flags.Flags, stack: contextlib.ExitStack) -> None:
    """Every process decodes, and only the leader reads and writes."""
    from gshard_moe.cli import staging
    from gshard_moe.cli.progress import LinesProgress
    from gshard_moe.cli.results import Results
    from gshard_moe.cli.windows import TextInput
    from gshard_moe.cluster.processes import on_leader, require_same
    from gshard_moe.decoding import Translator

    source = TextInput(values.input, "--input")
    total = on_leader(lambda: _check_files(values, source))
    require_same("flags", _request(values))
    overrides = flags.overrides(values)
    translator = Translator.load(workdir, values.step, mesh=values.mesh, overrides=overrides)
    _texts(translator, [], 1, values)  # refuses bad flags before any line is awaited

    names = [values.output, values.routes] if values.routes else [values.output]
    results: Results
    windows: Iterator[list[str]]

    def start() -> int:
        nonlocal results, windows
        paths = [Path(staging.local_name(name)).expanduser() if name else None for name in names]
        results = Results(paths, stack)
        windows = source.windows(_WINDOW_CHARACTERS * translator.decode.batch_size)
        windows = results.remaining(windows, _settings(workdir, translator, values))
        return results.lines

    def finish() -> None:
        results.finish()
        for name in filter(None, reversed(names)):
            staging.publish(name)

    done = on_leader(start)
    progress = LinesProgress("Translating", total, prints=not values.output)
    while window := on_leader(lambda: next(windows, None)):
        progress.starting(done, len(window))
        texts = _texts(translator, window, done + 1, values)
        on_leader(lambda: results.add(window, texts))  # noqa: B023
        done += len(window)
    on_leader(finish)
    progress.finish()


def _request(values: flags.Flags) -> dict[str, Any]:
    return {
        "n": values.nbest or 1,
        **{name: values[name].value for name in ("target_lang", "source_lang", "tag", "pivot")},
    }


def _texts(
    translator: "Translator", window: Sequence[str], first: int, values: flags.Flags
) -> list[str]:
    """What these lines add to the output, and to any file of routes."""
    if values.routes:
        traced = translator.nbest_with_routes(window, first_line=first, **_request(values))
        found = [hypotheses for hypotheses, _ in traced]
    else:
        found = translator.nbest(window, first_line=first, **_request(values))
    output = "".join(
        f"{number}\t{score:.4f}\t{line}\n" if values.nbest else f"{line}\n"
        for number, hypotheses in enumerate(found, first)
        for line, score in hypotheses
    )
    return [output, _routes_text(traced, first)] if values.routes else [output]


def _routes_text(traced: Sequence[tuple[Any, dict[str, Any]]], first: int) -> str:
    lines = (
        {"line": number, "translation": hypotheses[0].text, **routes}
        for number, (hypotheses, routes) in enumerate(traced, first)
    )
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def _settings(workdir: str, translator: "Translator", values: flags.Flags) -> dict[str, Any]:
    """All but the input that the results depend on, by its name in a message."""
    from gshard_moe.runs.checkpoints import Checkpoints
    from gshard_moe.runs.folder import RunFolder

    model = translator.model
    decode = translator.decode.model_dump(mode="json", exclude={"batch_size"})
    request = {name: value for name, value in _request(values).items() if name != "n"}
    return {
        "the checkpoint": [
            Checkpoints(RunFolder(workdir).checkpoints).digest(model.step),
            model.vocabulary.digest,
        ],
        "the model's config": model.config.model.model_dump(mode="json"),
        "data.row_length": model.config.data.row_length,
        "--nbest": values.nbest,
        **{f"--{name}": value for name, value in (decode | request).items()},
    }


def _check_files(values: flags.Flags, source: "TextInput") -> int | None:
    """Returns the number of input lines, if it can be known."""
    from gshard_moe.cli import staging
    from gshard_moe.outputs import output_file

    taken = {}
    if values.input:
        path = Path(staging.local_name(values.input)).expanduser().resolve()
        taken[path] = f"the input, {values.input}"
    for name in "output", "routes":
        if given := values[name].value:
            staging.require_writable(given, f"--{name}")
            path = output_file(staging.local_name(given), f"--{name}").resolve()
            if path in taken and (path.is_file() or not path.exists()):
                raise UserError(f"--{name} would overwrite {taken[path]}. Choose another file.")
            taken[path] = f"the {name}"
    return source.check()
