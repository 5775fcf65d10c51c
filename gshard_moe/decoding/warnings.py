"""Warnings about translations that may be wrong, and what to do about them."""

import logging
from collections.abc import Sequence

from gshard_moe.config import Direction
from gshard_moe.data.languages import base_language, english_name
from gshard_moe.decoding.lines import Line, Reading, Task, source_languages
from gshard_moe.errors import first_few
from gshard_moe.routing.router import ROUTERS
from gshard_moe.runs.model import TrainedModel
from gshard_moe.text.sentences import split_sentences

log = logging.getLogger(__name__)

_MOST_NUMBERS = 20  # in one warning


class Warnings:
    """Unless it `is_detailed`, it only counts the lines that were too long or were cut short.

    That suits scoring a test set, whose directions may be zero-shot on purpose, and are joined
    so that line numbers mean nothing.
    """

    def __init__(self, model: TrainedModel) -> None:
        self.is_detailed = False
        self._model = model
        self._seen: set[Direction] = set()

    def on_direction(self, direction: Direction) -> None:
        """Warns of an untrained direction, once."""
        model = self._model
        if direction in self._seen:
            return
        self._seen.add(direction)
        routing = model.config.model.routing
        if not direction.source and routing.languages and ROUTERS[routing.router].uses_languages:
            log.warning("The router is told each sentence's languages. Give source_lang too.")
        for field, code in zip(("{source_lang}", "{target_lang}"), direction, strict=True):
            if field in (model.vocabulary.prompt or "") and english_name(code) == code:
                log.warning("'%s' is no known code, so the prompt has it as the name.", code)
        if self.is_detailed and model.vocabulary.is_zero_shot(direction, model.directions):
            log.warning(
                "This model was never trained on %s, so expect poor results.%s",
                *(direction, self._pivot_hint(direction)),
            )

    def on_lines(self, lines: Sequence[Line], task: Task) -> None:
        longest = self._model.config.data.row_length
        excess = f"have over {longest} tokens, the most that this model was trained on"
        if self._model.vocabulary.is_joined:
            excess = f"leave too little of a row's {longest} tokens for their translation"
        long = [line.number for line in lines if line.is_long]
        self._warn(long, len(lines), f"lines {excess}, and are translated in parts")
        cut = [line.number for line in lines if any(one.is_cut for one in line.readings)]
        self._warn(cut, len(lines), "translations stopped at the length limit")
        if self.is_detailed and not task.decode.split_sentences:
            sources = source_languages(self._model, task.direction)
            target = base_language(task.direction.target)
            lost = [
                line.number
                for line in lines
                if any(_seems_lost(one, sources, target) for one in line.readings)
            ]
            remedy = " Without --nosplit_sentences, each sentence is translated by itself."
            self._warn(lost, len(lines), "translations seem to have lost a sentence", remedy)

    def on_pairs(self, lengths: Sequence[int], first_line: int, readable: int) -> None:
        """`lengths` are the places that the pairs take. Only up to `readable` tokens are scored."""
        trained = self._model.config.data.row_length
        numbered = list(enumerate(lengths, first_line))
        self._warn(
            [number for number, length in numbered if trained < length <= readable],
            len(lengths),
            f"pairs have over {trained} tokens, the most that this model was trained on, "
            "so their scores are unreliable",
        )
        unread = [number for number, length in numbered if length > readable]
        self._warn(unread, len(lengths), f"pairs have over {readable:,} tokens, and score -inf")

    def _warn(self, numbers: Sequence[int], total: int, finding: str, remedy: str = "") -> None:
        """Warns about the lines with these `numbers`, if there are any."""
        if numbers and self.is_detailed:  # the total would be that of one window of the input
            where = f"line{'s' * (len(numbers) > 1)} {first_few(numbers, _MOST_NUMBERS)}"
            log.warning("Some %s: %s.%s", finding, where, remedy)
        elif numbers:
            log.warning("%d of %d %s.%s", len(numbers), total, finding, remedy)

    def _pivot_hint(self, direction: Direction) -> str:
        trained = self._model.directions
        reached = {d.target for d in trained if d.source == direction.source}
        pivots = reached & {d.source for d in trained if d.target == direction.target}
        if not pivots or direction.source == direction.target:
            return ""
        pivot = "en" if "en" in pivots else min(pivots)
        return f" To translate through {pivot}, give --pivot={pivot}."


def _seems_lost(reading: Reading, sources: set[str], target: str) -> bool:
    """What the length limit cut off has its own warning."""
    if reading.is_cut:
        return False
    given = len(split_sentences(reading.source, sources))
    return given > 1 and len(split_sentences(reading.target, [target])) < given
