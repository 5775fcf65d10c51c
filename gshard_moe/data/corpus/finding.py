"""Finding a config's text: which directions there are, and the files of each."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence

from gshard_moe.config import DataConfig, Direction, Source
from gshard_moe.config.data import ANY_LANGUAGE
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.files.lines import TextFile
from gshard_moe.data.files.patterns import fill
from gshard_moe.data.formats.sources import OpenSource, open_source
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
    opened = [open_source(config, source, "train") for source in config.train]
    patterns = [Direction.parse(text) for text in config.directions]
    found: set[str] = set()
    if any(ANY_LANGUAGE in pattern for pattern in patterns):
        found = _languages(opened, config.named_languages)
    sides = [[found if name == ANY_LANGUAGE else [name] for name in p] for p in patterns]
    pairs = {Direction(a, b) for both in sides for a, b in itertools.product(*both) if a != b}
    candidates = expand(config.directions, pairs)
    corpus = _bitexts(config.train, opened, candidates or patterns, "train")
    for pattern in patterns:
        if not any(_matches(pattern, bitext.direction) for bitext in corpus):
            reasons = "; ".join(text.why_not(pattern) for text in opened)
            raise UserError(f"data.train has no text for {pattern}: {reasons}.")
    return Corpus(tuple(corpus), config.temperature)


def held_out_corpus(config: DataConfig, split: str, trained: Iterable[Direction]) -> list[Bitext]:
    """The dev or test text, for those directions that have some."""
    sources = getattr(config, split)
    opened = [open_source(config, source, split) for source in sources]
    return _bitexts(sources, opened, expand(config.directions, trained), split)


def narrowed(config: DataConfig, directions: Sequence[Direction]) -> DataConfig:
    """For these directions alone, without the sources that have no text in them."""
    config = config.updated(directions=list(map(str, directions)))

    def serves(source: Source, split: str) -> bool:
        allowed = expand(source.directions, directions) if source.directions else directions
        return bool(
            open_source(config, source, split).files([d for d in directions if d in allowed])
        )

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


def _languages(opened: Sequence[OpenSource], named: set[str]) -> set[str]:
    """What `xx` may stand for. A lone regional tag goes by the bare code that is used elsewhere."""
    own = [text.languages() for text in opened]
    bare = {tag for tags in own for tag in tags if "-" not in tag}
    found = set()
    for text, tags in zip(opened, own, strict=True):
        renamed = {}
        names = [] if text.has_exact_names else [*sorted(bare - tags), *named]
        for name in names:
            with contextlib.suppress(UserError):  # several regions, which each keep their tag
                renamed[match(name, tags)] = name
        found |= {renamed.get(tag, tag) for tag in tags}
    return found


def _bitexts(
    sources: Sequence[Source], opened: list[OpenSource], directions: list[Direction], split: str
) -> list[Bitext]:
    corpus = []
    for source, text in zip(sources, opened, strict=True):
        allowed = set(expand(source.directions, directions) if source.directions else directions)
        wanted = [direction for direction in directions if direction in allowed]
        if not wanted:
            continue
        found = text.files(wanted)
        if not found:
            raise UserError(
                f"data.{split} has no text for {wanted[0]} in {source}: {text.why_not(wanted[0])}."
            )
        for direction, paths in found.items():
            files = tuple(TextFile.scan(path, text.encoding) for path in paths)
            origin = fill(str(source), direction, "*")
            bitext = Bitext(direction, files, source.weight, source.tag, origin)
            if not bitext.size:
                raise UserError(f"{paths[0]}, in data.{split}, is empty.")
            corpus.append(bitext)
    return corpus
