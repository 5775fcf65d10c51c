"""Line-aligned text, named by a pattern such as `train.{pair}.{lang}.gz`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from gshard_moe.config import Direction, Source
from gshard_moe.data.files.download import local_copy
from gshard_moe.data.files.patterns import PLACEHOLDER, both_orders, fill, values_found
from gshard_moe.errors import UserError


class LanguageFiles:
    """A source with a plain text file for each language."""

    has_exact_names = True

    def __init__(self, source: Source, checksums: Mapping[str, str]) -> None:
        self.source = source
        self.checksums = checksums
        self.encoding = source.encoding

    def languages(self) -> set[str]:
        path = self.source.path
        return values_found(path, "lang") if path else set(self.source.files)

    def _name(self, pair: Direction, language: str) -> str:
        path = self.source.path
        return fill(path, pair, language) if path else self.source.files[language]


class TextFiles(LanguageFiles):
    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[Path]]:
        return {direction: found for direction in directions if (found := self._find(direction))}

    def why_not(self, direction: Direction) -> str:
        if self.source.path is None:
            return f"its 'files' are in {', '.join(self.source.files)}"
        names = self._names(direction, direction)
        return f"no file {' or '.join(n for n in names if not local_copy(n, self.checksums))}"

    def _names(self, direction: Direction, pair: Direction) -> list[str]:
        sides = [self._name(pair, language) for language in direction]
        return sides + [fill(name, pair, direction.target) for name in self.source.references]

    def _find(self, direction: Direction) -> list[Path] | None:
        if self.source.files and not self.source.files.keys() >= set(direction):
            return None
        for pair in both_orders(str(self.source), direction, self.checksums):
            names = self._names(direction, pair)
            paths = [local_copy(name, self.checksums) for name in names]
            if all(paths):
                return list(filter(None, paths))
            # `train.en` alone says nothing about de-en, but `train.de-en.en` lacks its partner.
            per_pair = set(PLACEHOLDER.findall(self.source.path or "")) - {"lang"}
            if self.source.files or all(paths[:2]) or (per_pair and any(paths)):
                raise UserError(f"No file {names[paths.index(None)]}, which {direction} needs.")
        return None
