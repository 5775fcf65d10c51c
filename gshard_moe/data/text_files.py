"""Line-aligned text, named by a pattern such as `train.{pair}.{lang}.gz`."""

import glob
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from etils import epath

from gshard_moe.config import Direction, Source
from gshard_moe.data.download import is_url, local_copy
from gshard_moe.errors import UserError

_PLACEHOLDER = re.compile(r"\{(lang|pair|src|tgt)\}")
_CODE = r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{2,8})*"
_EXTENSIONS = {"bak", "bz2", "csv", "gz", "ids", "log", "md", "tmx", "tsv", "txt", "xz", "zip"}


def fill(pattern: str, pair: Direction, language: str = "") -> str:
    values = {"lang": language, "pair": "-".join(pair), "src": pair.source, "tgt": pair.target}
    return _PLACEHOLDER.sub(lambda match: values[match[1]], pattern)


def _matching(literals: list[str]) -> list[str]:
    """The paths that have anything between these parts."""
    if not literals[0].startswith("gs://"):
        return glob.glob("*".join(map(glob.escape, literals)))
    folder, _, start = literals[0].rpartition("/")
    return [str(path) for path in epath.Path(folder).glob("*".join([start, *literals[1:]]))]


class TextFiles:
    def __init__(self, source: Source, checksums: Mapping[str, str]) -> None:
        if source.path and "{lang}" not in source.path:
            raise UserError(
                f"The source {source.path} has no {{lang}} in its name. Write a pattern such as "
                "corpus/train.{lang}, or give 'files' with a path for each language."
            )
        self.source = source
        self.checksums = checksums

    def languages(self) -> set[str]:
        pattern = self.source.path
        if pattern is None:
            return set(self.source.files)
        if is_url(pattern):
            raise UserError(
                f"Cannot list the languages at {pattern}; name each of data.directions."
            )
        parts = _PLACEHOLDER.split(pattern)
        literals, names = parts[::2], parts[1::2]
        first = names.index("lang")
        groups = [f"({_CODE})" if i == first else "[^/]+" for i in range(len(names))]
        regex = "".join(re.escape(a) + b for a, b in zip(literals, [*groups, ""], strict=True))
        paths = _matching(literals)
        return {match[1] for path in paths if (match := re.fullmatch(regex, path))} - _EXTENSIONS

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[Path]]:
        return {direction: found for direction in directions if (found := self._find(direction))}

    def why_not(self, direction: Direction) -> str:
        if self.source.path is None:
            return f"its 'files' are in {', '.join(self.source.files)}"
        names = self._names(direction, direction)
        return f"no file {' or '.join(n for n in names if not local_copy(n, self.checksums))}"

    def _names(self, direction: Direction, pair: Direction) -> list[str]:
        if self.source.path:
            sides = [fill(self.source.path, pair, language) for language in direction]
        else:
            sides = [self.source.files[language] for language in direction]
        return sides + [fill(name, pair, direction.target) for name in self.source.references]

    def _find(self, direction: Direction) -> list[Path] | None:
        if self.source.files and not self.source.files.keys() >= set(direction):
            return None
        for pair in direction, Direction(direction.target, direction.source):
            names = self._names(direction, pair)
            paths = [local_copy(name, self.checksums) for name in names]
            if all(paths):
                return list(filter(None, paths))
            # `train.en` alone says nothing about de-en, but `train.de-en.en` lacks its partner.
            per_pair = set(_PLACEHOLDER.findall(self.source.path or "")) - {"lang"}
            if self.source.files or all(paths[:2]) or (per_pair and any(paths)):
                raise UserError(f"No file {names[paths.index(None)]}, which {direction} needs.")
        return None
