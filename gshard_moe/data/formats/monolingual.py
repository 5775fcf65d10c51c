"""Text in one language, for language models: a file with a sentence or a document on each line."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from gshard_moe.config import Direction, Source
from gshard_moe.data.files.download import local_copy
from gshard_moe.data.files.patterns import fill, values_found
from gshard_moe.data.formats.record_files import has_record_format
from gshard_moe.errors import UserError


class Monolingual:
    """A `Reader` whose bitexts have the same file on both sides. Slow libraries load on demand."""

    def __init__(self, source: Source, checksums: Mapping[str, str], split: str) -> None:
        if source.format or source.references or has_record_format(str(source)):
            raise UserError(f"A language model reads plain text or TFDS, and {source} is neither.")
        self.source, self.checksums, self.split = source, checksums, split

    def languages(self) -> set[str]:
        if self.source.path == "cldr":
            from gshard_moe.data.formats.cldr import Cldr

            return Cldr(self.split).languages()
        return (
            values_found(self.source.path, "lang") if self.source.path else set(self.source.files)
        )

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[Path]]:
        found = {d: [path, path] for d in directions if (path := self._find(d))}
        if len({paths[0] for paths in found.values()}) < len(found):
            raise UserError(
                f"{self.source} would stand for several languages. Put {{lang}} in its path, or "
                "give it 'directions'."
            )
        return found

    def why_not(self, direction: Direction) -> str:
        if self.source.path == "cldr" or self.source.files:
            return f"it has no language '{direction.target}'"
        return f"no file {self._name(direction)}"

    def _name(self, direction: Direction) -> str | None:
        path, language = self.source.path, direction.target
        return fill(path, direction, language) if path else self.source.files.get(language)

    def _find(self, direction: Direction) -> Path | None:

        if self.source.path == "cldr":
            from gshard_moe.data.formats.cldr import Cldr

            pair = Direction("de" if direction.target == "en" else "en", direction.target)
            found = Cldr(self.source.split or self.split).files([pair])
            return found[pair][1] if found else None
        if str(self.source).startswith("tfds:"):
            from gshard_moe.data.formats.tfds import Tfds

            return Tfds(self.source, self.split, ()).text_file(direction.target)
        name = self._name(direction)
        return local_copy(name, self.checksums) if name else None
