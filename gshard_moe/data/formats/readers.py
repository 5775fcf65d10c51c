"""Readers by name. A reader turns one file into records, each with a text in several languages."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gshard_moe.data.files.archives import read_chunks
from gshard_moe.data.files.lines import raw_lines
from gshard_moe.data.formats.columns import Hints, Record
from gshard_moe.plugins import Registry


class SourceFile(NamedTuple):
    """A file to read, after any download, with what the config says about it."""

    path: Path
    encoding: str | None
    hints: Hints

    def lines(self) -> Iterator[str]:
        """Its text, decompressed and decoded, without the line ends."""
        blocks = raw_lines(read_chunks(self.path), self.path, self.encoding)
        return (line.removesuffix("\r") for line in itertools.chain.from_iterable(blocks))


# (a `SourceFile`, the source's `options` as keywords) -> a {language: text} for each record
Reader = Callable[..., Iterable[Record]]

READERS: Registry[Reader] = Registry("reader")


def register_reader(name: str) -> Callable[[Reader], Reader]:
    """A function decorator, after which `name` is a source's `format`, and a file extension."""
    return READERS.register(name)
