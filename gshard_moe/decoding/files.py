"""Translating and scoring files and pipes of any size. Only the leader reads and writes."""

import contextlib
import itertools
import json
import logging
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from gshard_moe.cluster.processes import on_leader, require_same
from gshard_moe.data.files.windows import TextInput
from gshard_moe.decoding.translator import Translator
from gshard_moe.errors import UserError
from gshard_moe.runs.claiming import require_outside_runs
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.storage.paths import PathName
from gshard_moe.storage.results import Results, Window, local_path, require_writable

log = logging.getLogger(__name__)

_WINDOW_CHARACTERS = 2000  # for each sentence of a batch, which makes some twenty batches
_SCORED_CHARACTERS = 500_000  # of the source, at a time


def translate_file(
    workdir: PathName,
    input: PathName | None = None,
    output: PathName | None = None,
    *,
    step: str | int = "latest",
    target_lang: str | None = None,
    source_lang: str | None = None,
    tag: str | None = None,
    pivot: str | None = None,
    nbest: int | None = None,
    routes: PathName | None = None,
    glossary: PathName | None = None,
    ensemble: Sequence[PathName] = (),
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
) -> None:
    """Translates a file as `translate` does, with its flags. The same call resumes after a kill.

    Without an `input` or an `output`, it uses the standard ones.
    """
    source = TextInput(os.fspath(input) if input else None, "--input")
    names = [os.fspath(output) if output else None, *([os.fspath(routes)] if routes else [])]
    total = on_leader(lambda: _check_files(source, names, glossary))
    request = {"target_lang": target_lang, "source_lang": source_lang, "tag": tag, "pivot": pivot}
    require_same("flags", [request, nbest, bool(routes), bool(glossary), len(ensemble)])
    translator = Translator.load(
        workdir, step, mesh=mesh, overrides=overrides, ensemble=ensemble, glossary=glossary
    )

    def texts(window: Window, first: int) -> list[str]:
        return _texts(translator, window, nbest, bool(routes), first_line=first, **request)

    texts([], 1)  # refuses bad flags before any line is awaited
    if translator.glossary:
        translator.glossary.require_any([translator.direction(source_lang, target_lang)])
    additions = {"glossary": None, "ensemble": None} | translator.additions()
    with contextlib.ExitStack() as stack:
        results: Results
        windows: Iterator[Window]

        def start() -> int:
            nonlocal results, windows
            results = Results(names, stack)
            windows = source.windows(_WINDOW_CHARACTERS * translator.decode.batch_size)
            windows = results.remaining(windows, _settings(translator, nbest, request | additions))
            return results.lines

        done = on_leader(start)
        progress = _Progress("Translating", total, prints=not output)
        while window := on_leader(lambda: next(windows, None)):
            progress.starting(done, len(window))
            found = texts(window, done + 1)
            on_leader(lambda: results.add(window, found))  # noqa: B023
            done += len(window)
        on_leader(lambda: results.finish())
    progress.finish()


def score_files(
    workdir: PathName,
    source: PathName,
    target: PathName,
    *,
    step: str | int = "latest",
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
    **request: Any,
) -> Iterator[list[float]]:
    """Scores two files as `score` does, and yields the log-probabilities of some pairs at a time.

    `request` has the languages and the tag of `Translator.score`.
    """
    sides = TextInput(os.fspath(source), "--source"), TextInput(os.fspath(target), "--target")
    total = on_leader(lambda: _count_pairs(*sides))
    require_same("flags", request)
    translator = Translator.load(workdir, step, mesh=mesh, overrides=overrides)
    translator.score([], [], **request)  # refuses bad flags before any line is awaited
    windows, done = _paired(*sides), 0
    progress = _Progress("Scoring", total, prints=True)
    while window := on_leader(lambda: next(windows, None)):
        sources, targets = window
        progress.starting(done, len(sources))
        yield translator.score(sources, targets, first_line=done + 1, **request)
        done += len(sources)
    progress.finish()


class _Progress:
    """Logs the progress through a file of `total` lines, if it takes more than one window."""

    def __init__(self, text: str, total: int | None, prints: bool) -> None:
        """A command that `prints` its results to the terminal shows no bar among them."""
        self._text = text
        self._total = 0 if prints and sys.stdout.isatty() else total or 0
        self._is_shown = False

    def starting(self, done: int, window: int) -> None:
        self._is_shown |= done + window < self._total
        if done < self._total:
            self._show(done)

    def finish(self) -> None:
        self._show(self._total)

    def _show(self, done: int) -> None:
        if self._is_shown:
            log.info("%s", self._text, extra={"progress": (done, self._total)})


def _texts(
    translator: Translator, window: Window, nbest: int | None, has_routes: bool, **request: Any
) -> list[str]:
    """What these lines add to the output, and to any file of routes."""
    first = request["first_line"]
    if has_routes:
        traced = translator.nbest_with_routes(window, nbest or 1, **request)
        found = [hypotheses for hypotheses, _ in traced]
    else:
        found = translator.nbest(window, nbest or 1, **request)
    output = "".join(
        f"{number}\t{score:.4f}\t{line}\n" if nbest else f"{line}\n"
        for number, hypotheses in enumerate(found, first)
        for line, score in hypotheses
    )
    if not has_routes:
        return [output]
    lines = (
        {"line": number, "translation": hypotheses[0].text, **routes}
        for number, (hypotheses, routes) in enumerate(traced, first)
    )
    return [output, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)]


def _settings(translator: Translator, nbest: int | None, request: dict[str, Any]) -> dict[str, Any]:
    """All but the input that the results depend on, by its name in a message."""
    model = translator.model
    decode = translator.decode.model_dump(mode="json", exclude={"batch_size"})
    return {
        "the checkpoint": [model.record.checkpoints.digest(model.step), model.vocabulary.digest],
        "the model's config": model.config.model.model_dump(mode="json"),
        "data.row_length": model.config.data.row_length,
        "data.prompt": model.config.data.prompt,
        "--nbest": nbest,
        **{f"--{name}": value for name, value in (decode | request).items()},
    }


def _check_files(
    source: TextInput, names: Sequence[str | None], glossary: PathName | None = None
) -> int | None:
    """Returns the number of input lines, if it can be known."""
    total = source.check()
    taken = {_identity(source.given and local_path(source.given), 0): f"the input, {source.name}"}
    if glossary:
        taken[_identity(local_path(os.fspath(glossary)), 0)] = "the glossary"
    for role, name in zip(("output", "routes"), names, strict=False):
        if name:
            require_outside_runs(name)
            require_writable(name, f"--{role}")
        if (own := _identity(name and local_path(name), 1)) and own in taken:
            writer = f"--{role}" if name else "Standard output"
            raise UserError(f"{writer} would overwrite {taken[own]}. Choose another file.")
        taken[own] = f"the {role}"
    return total


def _identity(path: PathName | None, standard: int) -> object:
    """What identifies a regular file under any name. No `path` means a standard stream."""
    if path and not os.path.exists(path):
        return os.path.realpath(path)
    found = os.stat(path or standard)
    return (found.st_dev, found.st_ino) if stat.S_ISREG(found.st_mode) else None


def _count_pairs(source: TextInput, target: TextInput) -> int | None:
    """Files of unequal length are refused before anything is printed."""
    sources, targets = _check_files(source, [None]), _check_files(target, [None])
    if sources is not None and targets is not None and sources != targets:
        raise _unequal(f"{source.name} has {sources:,} lines, but {target.name} has {targets:,}")
    return targets if sources is None else sources


def _paired(source: TextInput, target: TextInput) -> Iterator[tuple[Window, Window]]:
    lines = target.lines()
    for sources in source.windows(_SCORED_CHARACTERS):
        targets = list(itertools.islice(lines, len(sources)))
        if len(targets) < len(sources):
            raise _unequal(f"{target.name} has fewer lines than {source.name}")
        yield sources, targets
    if next(lines, None) is not None:
        raise _unequal(f"{target.name} has more lines than {source.name}")


def _unequal(finding: str) -> UserError:
    return UserError(f"{finding}. Line n of one must translate line n of the other.")
