"""Finding a config's text: which directions there are, and the files of each.

A column or file that holds numbers, labels or markup is left out or refused.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from gshard_moe.config import DataConfig, Direction, Source
from gshard_moe.config.data import ANY_LANGUAGE
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.corpus.source_report import SourceReport, require_few_skipped, with_reasons
from gshard_moe.data.files.lines import BadRow
from gshard_moe.data.files.patterns import fill
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.data.formats.line_aligned import AlignedFiles, MonolingualFiles
from gshard_moe.data.formats.readers import OpenSource
from gshard_moe.data.formats.record_files import RecordFiles
from gshard_moe.data.languages import is_language, is_placeholder, variants
from gshard_moe.data.workers import Workspace, concurrently
from gshard_moe.errors import UserError

_MARKUP, _NOTHING = "markup", "no text"


def training_corpus(config: DataConfig, space: Workspace | None = None) -> Corpus:
    """The training text, staged in `space` or the cache. Each named direction must have some."""
    space = space or Workspace.in_cache()
    if not config.train or not config.directions:
        raise UserError(
            "The config needs data.train and data.directions, as in "
            "data: {directions: [de-en], train: 'corpus/train.{lang}'}; "
            "for a language model, directions: [en]."
        )
    patterns = [Direction.parse(text) for text in config.directions]
    is_guessed = any(ANY_LANGUAGE in pattern for pattern in patterns)
    with _advising_on_bad_rows("train"):
        opened = _open_all(config, "train", space)
        found = _languages(opened, config.named_languages, space) if is_guessed else set()
        sides = [[found if name == ANY_LANGUAGE else [name] for name in p] for p in patterns]
        pairs = {Direction(a, b) for both in sides for a, b in itertools.product(*both) if a != b}
        candidates = expand(config.directions, pairs)
        corpus = _bitexts(config, opened, candidates or patterns, "train", space)
    for pattern in patterns:
        if not any(matches(pattern, bitext.direction) for bitext in corpus):
            reasons = "; ".join(_why_not(text, pattern) for text in opened)
            raise UserError(f"data.train has no text for {pattern}: {reasons}.")
    reports = [
        SourceReport.of(str(source), text, [b for b in corpus if b.source == i], is_guessed)
        for i, (source, text) in enumerate(zip(config.train, opened, strict=True))
    ]
    skipped = [rows for text in opened for rows in text.skipped.values()]
    return Corpus(config, corpus, reports, skipped, space)


def held_out_corpus(
    config: DataConfig, split: str, trained: Iterable[Direction], space: Workspace | None = None
) -> list[Bitext]:
    """The dev or test text, for those directions that have some."""
    space = space or Workspace.in_cache()
    with _advising_on_bad_rows(split):
        opened = _open_all(config, split, space)
        return _bitexts(config, opened, expand(config.directions, trained), split, space)


def narrowed(config: DataConfig, directions: Sequence[Direction]) -> DataConfig:
    """The config for these directions alone, without the sources that have no text in them."""
    config = config.updated(directions=list(map(str, directions)))

    def serves(source: Source, split: str) -> bool:
        text = _open_source(config, source, split, Workspace.in_cache())
        return bool(text.files(served(source, directions)))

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
        directions += [d for d in known if matches(pattern, d)] if wild else [pattern]
    return list(dict.fromkeys(directions))


def served(source: Source, directions: Sequence[Direction]) -> list[Direction]:
    """Those of `directions` that the source's own `directions` allow."""
    allowed = set(expand(source.directions, directions) if source.directions else directions)
    return [direction for direction in directions if direction in allowed]


def matches(pattern: Direction, direction: Direction) -> bool:
    return all(
        wanted in (ANY_LANGUAGE, got) for wanted, got in zip(pattern, direction, strict=True)
    )


def _languages(opened: Sequence[OpenSource], named: set[str], space: Workspace) -> set[str]:
    """The languages that `xx` may stand for.

    A regional tag such as en-GB counts as en if the config names en, or if it is a source's only
    English and another source has en.
    """
    own = concurrently(lambda text: text.languages(), opened, space.is_remote)
    bare = {tag for tags in own for tag in tags if "-" not in tag}
    found = set()
    for text, tags in zip(opened, own, strict=True):
        if text.has_exact_names:
            found |= tags
            continue
        renamed = {}
        for name in sorted(bare - tags):
            with contextlib.suppress(UserError):  # several scripts, which each keep their tag
                if len(own_tags := variants(name, tags)) == 1:
                    renamed[own_tags[0]] = name
        for name in sorted(named):
            with contextlib.suppress(UserError):
                renamed |= dict.fromkeys(variants(name, tags, named), name)
        found |= {renamed.get(tag, tag) for tag in tags}
    return found


def _bitexts(
    config: DataConfig,
    opened: Sequence[OpenSource],
    directions: Sequence[Direction],
    split: str,
    space: Workspace,
) -> list[Bitext]:
    def of_source(i: int) -> list[Bitext]:
        source, text = getattr(config, split)[i], opened[i]
        if not (wanted := served(source, directions)):
            return []
        found = text.files(wanted)
        require_few_skipped(str(source), text.skipped.values())
        unfit = _unfit_languages(found, config.named_languages, source)
        text.left_out |= unfit
        found = {d: files for d, files in found.items() if unfit.keys().isdisjoint(d)}
        if not found:
            raise UserError(
                f"data.{split} has no text for {wanted[0]} in {source}: "
                f"{_why_not(text, wanted[0])}."
            )
        bitexts = [
            Bitext(direction, tuple(files), source.tag, fill(str(source), direction, "*"), i)
            for direction, files in found.items()
        ]
        for bitext in bitexts:
            if not bitext.size:
                raise UserError(f"{bitext.files[0].name}, in data.{split}, is empty.")
            if split != "train":
                _refuse_blank(bitext, split)
        return bitexts

    by_source = concurrently(of_source, range(len(opened)), space.is_remote)
    return list(itertools.chain.from_iterable(by_source))


def _refuse_blank(bitext: Bitext, split: str) -> None:
    for language, file in zip(bitext.direction, bitext.files, strict=False):
        if language and not file.contents.sampled:
            raise UserError(
                f"The '{language}' text of {file.name}, in data.{split}, holds only empty lines."
            )


def _why_not(text: OpenSource, direction: Direction) -> str:
    left_out = f"; left out {with_reasons(text.left_out)}" if text.left_out else ""
    return text.why_not(direction) + left_out


@contextlib.contextmanager
def _advising_on_bad_rows(split: str) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        if split != "train":
            raise UserError(f"{error} A {split} set never skips rows.") from None
        raise UserError(
            f"{error} To train without the few such rows, set `bad_rows: skip` in the source."
        ) from None


def _unfit_languages(
    found: Mapping[Direction, Sequence[TextFile]], named: Collection[str], source: Source
) -> dict[str, str]:
    """The languages whose text is not sentences, each with what it holds instead.

    Only those that `xx` picked are returned. One that the user named is an error.
    """
    chosen = {*named, *source.files, *source.columns}
    unfit = {}
    for direction, files in found.items():
        for i, file in enumerate(files):
            language = direction[min(i, 1)]
            partner = files[0 if i else 1] if direction.source else None
            if not language or not (kind := _unfit_kind(file, partner)):
                continue
            if language not in chosen and not (kind == _MARKUP and is_language(language)):
                unfit[language] = kind
            elif kind != _NOTHING and not is_placeholder(language):
                raise UserError(_unfit_message(file, language, kind))
    return unfit


def _unfit_kind(file: TextFile, partner: TextFile | None) -> str | None:
    contents = file.contents
    if not contents.sampled:
        return _NOTHING if file.lines else None
    if contents.is_markup and not file.has_inline_markup:
        return _MARKUP
    if contents.is_numbers:
        return "only numbers or identifiers"
    return "only labels" if partner and contents.is_labels_for(partner.contents) else None


def _unfit_message(file: TextFile, language: str, kind: str) -> str:
    name = file.name
    what = f"The column for '{language}' in {name}" if file.is_column else name
    if kind == _MARKUP:
        remedy = (
            "Take the text out of it first. For TMX, XLIFF, JSON or WMT's XML, name one file, "
            "without {lang}, and set the source's format if the extension does not tell it."
        )
    else:
        remedy = file.advice or "Check the source's columns or files."
    return f"{what} holds {kind}, such as '{file.contents.example}', and not sentences. {remedy}"


def _open_all(config: DataConfig, split: str, space: Workspace) -> list[OpenSource]:
    return [_open_source(config, source, split, space) for source in getattr(config, split)]


def _open_source(config: DataConfig, source: Source, split: str, space: Workspace) -> OpenSource:
    is_monolingual = any(not Direction.parse(name).source for name in config.directions)
    if split != "train":  # a score on fewer lines could not be compared with published ones
        source, config = source.updated(bad_rows="error"), config.updated(join_files=True)
    # Imported on demand: these libraries take a while to load.
    if source.kind == "cldr":
        from gshard_moe.data.formats.cldr import Cldr

        return Cldr(source.split or split, space)
    if source.kind == "tfds":
        from gshard_moe.data.formats.tfds import MonolingualTfds, open_tfds

        if is_monolingual:
            return MonolingualTfds(source, split, space)
        return open_tfds(source, split, config, space)
    if is_monolingual:
        return MonolingualFiles(source, config, space)
    if source.kind == "aligned":
        return AlignedFiles(source, config, space)
    return RecordFiles(source, config, space)
