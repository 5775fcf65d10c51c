"""A user's glossary: a table of terms, with the languages in its header."""

import itertools
import logging
import os
import re
from collections.abc import Collection

from gshard_moe.config import DataConfig, Direction
from gshard_moe.data.formats.record_files import RecordFiles
from gshard_moe.data.languages import closest
from gshard_moe.data.workers import Workspace
from gshard_moe.errors import UserError, first_few
from gshard_moe.storage.cache import json_digest
from gshard_moe.storage.paths import PathName
from gshard_moe.text.terms import TermIndex

log = logging.getLogger(__name__)

# The readers' advice is for a corpus, which has keys in a config. A glossary has only its path.
_CORPUS_REMEDY = re.compile(r"(Set the|A corpus in|For line-aligned|Name the) .*\{path: FILE.*")
_REMEDY = "A glossary is a table, such as a .tsv or .csv file, whose header names the languages."


class Glossary:
    def __init__(self, path: PathName, directions: Collection[Direction] = ()) -> None:
        """The languages of a model's `directions` may head a column even if they are no codes."""
        if not isinstance(path, str | os.PathLike):
            raise UserError("Give this glossary as a file. A dict serves one call of `translate`.")
        self.name = os.fspath(path)
        try:
            self._languages, self._pairs = _read(self.name, directions)
        except UserError as error:
            raise UserError(_CORPUS_REMEDY.sub(_REMEDY, str(error))) from None
        if not self._pairs:
            raise UserError(f"{self.name} holds no terms. Give each language a column.")
        self.digest = json_digest(sorted(self._pairs.items()))
        self._indexes: dict[Direction, TermIndex] = {}

    def index(self, direction: Direction) -> TermIndex:
        """It is empty if the glossary lacks the direction."""
        if direction not in self._indexes:
            pairs = self._pairs.get(self._own(direction), ())
            if alone := [repr(term) for term, target in pairs if term and not target.strip()]:
                log.warning("%s has no %s for %s.", self.name, direction.target, first_few(alone))
            self._indexes[direction] = TermIndex(pairs)
        return self._indexes[direction]

    def require_any(self, directions: Collection[Direction]) -> None:
        pairs = (pair for own in directions for pair in self._pairs.get(self._own(own), ()))
        if not any(map(all, pairs)):
            raise UserError(
                f"{self.name} has no terms for {first_few(list(directions))}. Its languages are "
                f"{', '.join(self._languages)}."
            )

    def _own(self, direction: Direction) -> Direction:
        try:
            return Direction(*(closest(code, self._languages) or "" for code in direction))
        except UserError:
            raise UserError(
                f"Several columns of {self.name} could serve {direction}. Head the one to use "
                "with the model's own code."
            ) from None


def _read(
    name: str, directions: Collection[Direction]
) -> tuple[list[str], dict[Direction, list[tuple[str, str]]]]:
    """The table's languages, and the pairs of terms between any two."""
    is_text = name.lower().endswith(".txt")  # as Excel names a TSV file
    source = {"path": name, "format": "tsv" if is_text else None}
    config = DataConfig(train=source, directions=["xx-xx", *map(str, directions)])
    table = RecordFiles(config.train[0], config, Workspace.in_cache())
    languages = sorted(table.languages())
    wanted = list(itertools.starmap(Direction, itertools.permutations(languages, 2)))
    return languages, {
        direction: list(zip(files[0].read(), files[1].read(), strict=True))
        for direction, files in table.files(wanted).items()
    }
