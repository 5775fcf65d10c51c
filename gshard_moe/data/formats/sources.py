"""Opening a config's source, whatever its kind."""

from gshard_moe.config import DataConfig, Direction, Source
from gshard_moe.data.formats.base import OpenSource
from gshard_moe.data.formats.monolingual import MonolingualFiles
from gshard_moe.data.formats.record_files import RecordFiles
from gshard_moe.data.formats.text_files import TextFiles


def open_source(config: DataConfig, source: Source, split: str) -> OpenSource:
    is_monolingual = any(not Direction.parse(name).source for name in config.directions)
    if split != "train":  # a score on fewer lines would compare with nobody's
        source = source.updated(bad_rows="error")
    # Imported on demand: these libraries take a while to load.
    if source.kind == "cldr":
        from gshard_moe.data.formats.cldr import Cldr

        return Cldr(source.split or split)
    if source.kind == "tfds":
        from gshard_moe.data.formats.tfds import MonolingualTfds, Tfds

        kind = MonolingualTfds if is_monolingual else Tfds
        return kind(source, split, config)
    if is_monolingual:
        return MonolingualFiles(source, config.checksums)
    if source.kind == "aligned":
        return TextFiles(source, config.checksums)
    return RecordFiles(source, config)
