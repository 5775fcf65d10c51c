"""Finding a config's text: which directions there are, and the files of each."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence

from gshard_moe.config import DataConfig, Direction, Source
from gshard_moe.config.data import ANY_LANGUAGE
from gshard_moe.data.corpus.bitext import Bitext, Reader
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.files.lines import TextFile
from gshard_moe.data.files.patterns import fill
from gshard_moe.data.formats.monolingual import Monolingual
from gshard_moe.data.formats.record_files import RecordFiles
from gshard_moe.data.formats.text_files import TextFiles
from gshard_moe.data.languages import match
from gshard_moe.errors import UserError


def training_corpus(config: DataConfig) -> Corpus:
    """The training text. Every direction that is named must have some."""
    if not config.train or not config.directions:
        raise UserError(
            "The config needs data.train and data.directions, as in "
            "data: {directions: [de-en], train: 'corpus/train.{lang}'}; "
            "for a language model, directions: [en]."
        )
    readers = [_reader(config, source, "train") for source in config.train]
    patterns = [Direction.parse(text) for text in config.directions]
    found: set[str] = set()
    if any(ANY_LANGUAGE in pattern for pattern in patterns):
        found = _languages(readers, _named(config))
    sides = [[found if name == ANY_LANGUAGE else [name] for name in p] for p in patterns]
    pairs = {Direction(a, b) for both in sides for a, b in itertools.product(*both) if a != b}
    candidates = expand(config.directions, pairs)
    corpus = _bitexts(config.train, readers, candidates or patterns, "train")
    for pattern in patterns:
        if not any(_matches(pattern, bitext.direction) for bitext in corpus):
            reasons = "; ".join(reader.why_not(pattern) for reader in readers)
            raise UserError(f"data.train has no text for {pattern}: {reasons}.")
    return Corpus(tuple(corpus), config.temperature)


def held_out_corpus(config: DataConfig, split: str, trained: Iterable[Direction]) -> list[Bitext]:
    """The dev or test text, for those directions that have some."""
    sources = getattr(config, split)
    readers = [_reader(config, source, split) for source in sources]
    return _bitexts(sources, readers, expand(config.directions, trained), split)


def narrowed(config: DataConfig, directions: Sequence[Direction]) -> DataConfig:
    """For these directions alone, without the sources that have no text in them."""
    config = config.updated(directions=list(map(str, directions)))

    def serves(source: Source, split: str) -> bool:
        allowed = expand(source.directions, directions) if source.directions else directions
        return bool(_reader(config, source, split).files([d for d in directions if d in allowed]))

    kept = {
        split: [source for source in getattr(config, split) if serves(source, split)]
        for split in ("train", "dev", "test")
    }
    # If all the training text is gone, `training_corpus` will say where it looked.
    return config.updated(**kept | {"train": kept["train"] or config.train})


def expand(names: Sequence[str], known: Iterable[Direction]) -> list[Direction]:
    """Parses directions, replacing those with `xx` by their matches among `known`."""
    known = sorted(known)
    directions = []
    for pattern in map(Direction.parse, names):
        wild = ANY_LANGUAGE in pattern
        directions += [d for d in known if _matches(pattern, d)] if wild else [pattern]
    return list(dict.fromkeys(directions))


def _matches(pattern: Direction, direction: Direction) -> bool:
    return all(
        wanted in (ANY_LANGUAGE, got) for wanted, got in zip(pattern, direction, strict=True)
    )


def _reader(config: DataConfig, source: Source, split: str) -> Reader:
    if any(not Direction.parse(name).source for name in config.directions):
        return Monolingual(source, config.checksums, split)
    # Imported on demand: these libraries take a while to load.
    if source.path == "cldr":
        from gshard_moe.data.formats.cldr import Cldr

        return Cldr(source.split or split)
    if str(source).startswith("tfds:"):
        from gshard_moe.data.formats.tfds import Tfds

        return Tfds(source, split, _named(config))
    if source.files or "{lang}" in str(source):
        return TextFiles(source, config.checksums)
    return RecordFiles(source, config.checksums, _named(config))


def _named(config: DataConfig) -> set[str]:
    return {name for text in config.directions for name in Direction.parse(text)} - {ANY_LANGUAGE}


def _languages(readers: Sequence[Reader], named: set[str]) -> set[str]:
    """What `xx` may stand for. A lone regional tag goes by the bare code that is used elsewhere."""
    own = [reader.languages() for reader in readers]
    bare = {tag for tags in own for tag in tags if "-" not in tag}
    found = set()
    for reader, tags in zip(readers, own, strict=True):
        renamed = {}
        for name in (
            [] if isinstance(reader, TextFiles | Monolingual) else [*sorted(bare - tags), *named]
        ):
            with contextlib.suppress(UserError):  # several regions, which each keep their tag
                renamed[match(name, tags)] = name
        found |= {renamed.get(tag, tag) for tag in tags}
    return found


def _bitexts(
    sources: Sequence[Source], readers: list[Reader], directions: list[Direction], split: str
) -> list[Bitext]:
    corpus = []
    for source, reader in zip(sources, readers, strict=True):
        allowed = set(expand(source.directions, directions) if source.directions else directions)
        wanted = [direction for direction in directions if direction in allowed]
        if not wanted:
            continue
        found = reader.files(wanted)
        if not found:
            raise UserError(
                f"data.{split} has no text for {wanted[0]} in {source}: "
                f"{reader.why_not(wanted[0])}."
            )
        for direction, paths in found.items():
            files, origin = tuple(map(TextFile.scan, paths)), fill(str(source), direction, "*")
            bitext = Bitext(direction, files, source.weight, source.tag, origin)
            if not bitext.size:
                raise UserError(f"{paths[0]}, in data.{split}, is empty.")
            corpus.append(bitext)
    return corpus
