"""How the stages of a translation ask the model, so that all lines share its batches.

A stage is a generator. It yields queries, is sent the translations of each, and returns its own.
"""

import heapq
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from gshard_moe.text.terms import Term


class Query(NamedTuple):
    line: int  # its number
    text: str
    prefix: str = ""  # that its translation must begin with
    terms: Sequence[Term] = ()  # that its translation must hold


class Translation(NamedTuple):
    text: str
    score: float = 0.0
    readings: tuple[Any, ...] = ()  # the decoder's result for each query that it was made from

    def with_text(self, text: str) -> "Translation":
        return Translation(text, self.score, self.readings)


Translations = list[Translation]  # of one text; never empty
Result = TypeVar("Result")
Steps = Generator[list[Query], list[Translations], Result]


def together(stages: Iterable[Steps[Result]]) -> Steps[list[Result]]:
    """Runs stages side by side, merging their queries, and returns the result of each."""
    running = dict(enumerate(stages))
    results: dict[int, Result] = {}
    answers: dict[int, Any] = dict.fromkeys(running)
    while answers:
        asked = {}
        for i, answer in answers.items():
            try:
                asked[i] = running[i].send(answer)
            except StopIteration as stopped:
                results[i] = stopped.value
        found = iter((yield [q for queries in asked.values() for q in queries]) if asked else ())
        answers = {i: list(itertools.islice(found, len(queries))) for i, queries in asked.items()}
    return [results[i] for i in running]


def combined(
    parts: Sequence[Translations], join: Callable[[list[str]], str], are_samples: bool
) -> Translations:
    """Joins the translations of parts into those of the whole: the best ones, or samples.

    The score of a whole is the mean of its parts' scores.
    """
    if len(parts) == 1:
        return [one.with_text(join([one.text])) for one in parts[0]]
    count = max(map(len, parts), default=1)
    chosen: list[tuple[Translation, ...]] = [()]
    if are_samples:
        chosen = [tuple(part[i % len(part)] for part in parts) for i in range(count)]
    else:
        for part in parts:
            longer = [(*so_far, one) for so_far in chosen for one in part]
            chosen = heapq.nlargest(count, longer, key=_total)
    return [
        Translation(
            join([one.text for one in own]),
            _total(own) / max(len(own), 1),
            tuple(reading for one in own for reading in one.readings),
        )
        for own in chosen
    ]


def _total(translations: Sequence[Translation]) -> float:
    return sum(one.score for one in translations)
