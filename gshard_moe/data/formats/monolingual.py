"""Text in one language, for language models: a file with a sentence or a document on each line."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gshard_moe.config import Direction, Source
from gshard_moe.data.files.download import local_copy
from gshard_moe.data.formats.record_files import has_record_format
from gshard_moe.data.formats.text_files import LanguageFiles
from gshard_moe.errors import UserError


class MonolingualFiles(LanguageFiles):
    def __init__(self, source: Source, checksums: Mapping[str, str]) -> None:
        if source.format or source.options or source.references or has_record_format(str(source)):
            raise UserError(f"A language model reads plain text or TFDS, and {source} is neither.")
        super().__init__(source, checksums)

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[Path]]:
        return on_both_sides(self.source, directions, self._find)

    def why_not(self, direction: Direction) -> str:
        if self.source.files:
            return f"it has no language '{direction.target}'"
        return f"no file {self._name(direction, direction.target)}"

    def _find(self, direction: Direction) -> Path | None:
        if self.source.files and direction.target not in self.source.files:
            return None
        return local_copy(self._name(direction, direction.target), self.checksums)


def on_both_sides(
    source: Source, directions: Sequence[Direction], find: Callable[[Direction], Path | None]
) -> dict[Direction, list[Path]]:
    """Each language's file, as both sides of a bitext."""
    paths = {direction: path for direction in directions if (path := find(direction))}
    if len(set(paths.values())) < len(paths):
        raise UserError(
            f"{source} would stand for several languages. Put {{lang}} in its path, or "
            "give it 'directions'."
        )
    return {direction: [path, path] for direction, path in paths.items()}
