"""Opening a config's source, whatever its kind."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from gshard_moe.config import DataConfig, Direction, Source
from gshard_moe.data.formats.monolingual import MonolingualFiles
from gshard_moe.data.formats.record_files import RecordFiles
from gshard_moe.data.formats.text_files import TextFiles


class OpenSource(Protocol):
    """For a language model's direction, the same file stands on both sides."""

    encoding: str | None  # of the files that it gives
    has_exact_names: bool  # whether a language must be asked for just as `languages` spells it

    def languages(self) -> set[str]:
        """The codes that `xx` in a direction may stand for."""

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[Path]]:
        """Line-aligned files, for those of `directions` that the source has."""

    def why_not(self, direction: Direction) -> str:
        """Why `files` left out a direction."""


def open_source(config: DataConfig, source: Source, split: str) -> OpenSource:
    is_monolingual = any(not Direction.parse(name).source for name in config.directions)
    # Imported on demand: these libraries take a while to load.
    if source.kind == "cldr":
        from gshard_moe.data.formats.cldr import Cldr

        return Cldr(source.split or split)
    if source.kind == "tfds":
        from gshard_moe.data.formats.tfds import MonolingualTfds, Tfds

        kind = MonolingualTfds if is_monolingual else Tfds
        return kind(source, split, config.named_languages)
    if is_monolingual:
        return MonolingualFiles(source, config.checksums)
    if source.kind == "aligned":
        return TextFiles(source, config.checksums)
    return RecordFiles(source, config.checksums, config.named_languages)
