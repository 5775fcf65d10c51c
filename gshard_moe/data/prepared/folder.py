"""Opening a prepared folder: the part of it that a config asks for, and its dev and test sets."""

import dataclasses
import functools
import glob
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from gshard_moe.config import Config, DataConfig, Direction, Source
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.discovery import expand, held_out_corpus, matches, served
from gshard_moe.data.corpus.mixture import Mixture
from gshard_moe.data.files.download import cached_only, find_file, split_archive
from gshard_moe.data.files.patterns import PLACEHOLDER
from gshard_moe.data.files.staging import Draft, Recipe, stage
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.data.prepared.manifest import REMAKE, Entry, Manifest, checksum, tokenization
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.data.workers import Workspace, concurrently
from gshard_moe.errors import RunError, UserError, first_few
from gshard_moe.storage.objects import Store
from gshard_moe.storage.paths import PathName, as_path

log = logging.getLogger(__name__)

HELD_OUT = "dev", "test"

_OF_TRAINING = {"name", "directions", "weight", "first_step", "last_step"}  # and not of the text

Move = tuple[str, str]  # the folder that a config's relative paths start at: then, and now


@dataclasses.dataclass(frozen=True)
class Prepared(Mixture[Entry]):
    """The rows that a config trains on. Each entry's `source` is a place in that config."""

    held_out: Sequence[Entry]
    store: Store
    manifest: Manifest
    unaudited: Sequence[Source] = ()  # the dev and test sources that the folder lacks

    @classmethod
    def open(cls, data: DataConfig) -> Self:
        store, manifest = _open(data)
        if data.join_files != manifest.data.join_files:
            raise UserError(
                f"{store.root} was prepared with another data.join_files, and so has other rows. "
                "For a run that has begun, give `prepare` its --workdir."
            )
        move, known = _move(data, store, manifest), _directions(manifest)
        if any(move):
            log.info("Paths in %s stand for those in %s, which were prepared.", *reversed(move))
        directions = expand(data.directions, known)
        bitexts, reports = [], []
        for i, source in enumerate(data.train):
            if (own := _entries(manifest, "train", i, source, move, directions)) is None:
                raise UserError(
                    f"{store.root} was not prepared with {source} as data.train has it, or not "
                    f"for all of {first_few(directions)}. Run `gshard-moe prepare` again to add "
                    "it, or set data.train to null to take what the folder holds."
                )
            bitexts += own
            reports.append(manifest.reports[_listed(manifest, "train", source, move)[0]])
        for pattern in map(Direction.parse, data.directions):
            if not any(matches(pattern, bitext.direction) for bitext in bitexts):
                raise UserError(
                    f"{store.root} has no text for {pattern}, only for {first_few(known)}."
                )
        held_out, unaudited = [], []
        for split in HELD_OUT:
            for i, source in enumerate(getattr(data, split)):
                own = _entries(manifest, split, i, source, move, directions)
                held_out += own or []
                unaudited += [source] if own is None else []
        return cls(data, bitexts, reports, held_out, store, manifest, unaudited)

    def row_weights(self, step: int) -> list[float]:
        """The rows to draw from each bitext at a step, for each pair that is drawn."""
        shares = self.shares([bitext.pairs for bitext in self], step)
        return [share and share * x.rows / x.pairs for share, x in zip(shares, self, strict=True)]

    def require_tokens_of(self, vocabulary: Vocabulary) -> None:
        for bitext in self:
            if bitext.tokenization != tokenization(vocabulary, bitext.direction, bitext.tag):
                raise UserError(
                    f"{self.store.root} holds {bitext.direction} in other tokens than this model "
                    "reads. Prepare a new folder, and give it the model's run as --workdir, or "
                    "its parent as --init_from."
                )


def store_at(folder: PathName) -> Store:
    return Store(os.fspath(as_path(folder)))


def with_prepared(config: Config, has_vocabulary: bool) -> Config:
    """Fills in what a config with `data.prepared` leaves to that folder."""
    if not config.data.prepared:
        return config
    store, manifest = _open(config.data)
    other = _other_settings(manifest, config, has_vocabulary)
    values = {key: value for key, value in other.items() if not config.is_chosen(key)}
    if not config.data.train:
        names = (name for name in ("directions", "train", *HELD_OUT) if not config[f"data.{name}"])
        values |= {f"data.{name}": getattr(manifest.data, name) for name in names}
        values["data.join_files"] = manifest.data.join_files
    require_settings(store, manifest, config := config.with_values(values), has_vocabulary)
    return config


def require_settings(
    store: Store, manifest: Manifest, config: Config, has_vocabulary: bool
) -> None:
    """With `has_vocabulary`, a model brings its own, and the config's settings do not count."""
    if other := _other_settings(manifest, config, has_vocabulary):
        listed = ", ".join(f"{key}: {json.dumps(value)}" for key, value in other.items())
        raise UserError(
            f"{store.root} was prepared with {listed}. Keep that, or prepare the corpus in a new "
            "folder."
        )


def held_out_text(data: DataConfig, split: str, trained: Iterable[Direction]) -> list[Bitext]:
    """The dev or test text: from the prepared folder, or else from the source's own files."""
    trained = list(trained)
    store = store_at(data.prepared) if data.prepared else None
    if not (store and (manifest := Manifest.find(store))):
        if store:
            log.warning("data.prepared is gone from %s, so data.%s is read.", store.root, split)
        return held_out_corpus(data, split, trained)
    move, directions = _move(data, store, manifest), expand(data.directions, trained)
    bitexts = []
    for i, source in enumerate(getattr(data, split)):
        if entries := _entries(manifest, split, i, source, move, directions):
            bitexts += concurrently(functools.partial(_copied, store), entries, store.is_remote)
        else:
            own = held_out_corpus(data.updated(**{split: [source]}), split, trained)
            bitexts += [dataclasses.replace(bitext, source=i) for bitext in own]
    return bitexts


def write_copies(store: Store, split: str, bitext: Bitext) -> list[str]:
    """Stores the sides of a dev or test set as plain text, and returns their names."""
    names = []
    for i, file in enumerate(bitext.files):
        content = "".join(f"{line}\n" for line in file.read()).encode()
        language = bitext.direction[min(i, 1)] or bitext.direction.target
        names.append(f"{split}/{checksum(content)}.{language}")
        store.put(names[-1], content)
    return names


def _copied(store: Store, entry: Entry) -> Bitext:
    def text(name: str) -> TextFile:
        recipe = Recipe(["copy", name], functools.partial(_stage_copy, store, name))
        [made] = stage(Workspace.in_cache(), [recipe])
        return TextFile(store.path(name), [[made.piece("text", [store.path(name)])]])

    files = tuple(map(text, entry.copies))
    return Bitext(entry.direction, files, entry.tag, entry.origin, entry.source)


def _stage_copy(store: Store, name: str, draft: Draft) -> None:
    content = store.get(name)
    if content is None or checksum(content) not in name:
        raise RunError(f"{store.path(name)} is damaged or missing. {REMAKE}")
    draft["text"].add(content.decode().split("\n")[:-1])


def _open(data: DataConfig) -> tuple[Store, Manifest]:
    store = store_at(str(data.prepared))
    if not (manifest := Manifest.find(store)):
        raise UserError(
            f"{store.root} holds no prepared corpus. Check data.prepared, or let "
            "`gshard-moe prepare` finish it."
        )
    return store, manifest


def _other_settings(manifest: Manifest, config: Config, has_vocabulary: bool) -> dict[str, Any]:
    """The folder's value of each key that decides the rows, where the config has another."""
    kinds = ("row_length", "prompt", *(() if has_vocabulary else ("normalize", "vocab.")))
    stored = {f"data.{key}": x for key, x in manifest.data.leaves() if key.startswith(kinds)}

    def is_same(key: str) -> bool:
        if not (key.endswith("model") and config[key] and stored[key]):
            return config[key] == stored[key]
        with cached_only():
            given = find_file(config[key], config.data.checksums)
        if not given:  # as on a host that has only the folder
            return os.path.basename(config[key]) == os.path.basename(stored[key])
        return checksum(b"".join(given.chunks())) in manifest.vocabulary.values()

    return {key: value for key, value in stored.items() if not is_same(key)}


def _directions(manifest: Manifest) -> list[Direction]:
    return sorted({entry.direction for entry in manifest.entries if entry.split == "train"})


def _entries(
    manifest: Manifest,
    split: str,
    place: int,
    source: Source,
    move: Move,
    directions: Sequence[Direction],
) -> list[Entry] | None:
    """A source's bitexts, in the order of `directions`. None unless it was read for them all."""
    listed, wanted = _listed(manifest, split, source, move), served(source, directions)
    asked = expand(manifest.data.directions, wanted)
    sources = getattr(manifest.data, split)
    if not listed or set(wanted) - {d for i in listed for d in served(sources[i], asked)}:
        return None
    own = {x.direction: x for x in manifest.entries if x.split == split and x.source in listed}
    return [own[d].model_copy(update={"source": place}) for d in wanted if d in own]


def _listed(manifest: Manifest, split: str, source: Source, move: Move) -> list[int]:
    """The places of the manifest's sources that name the same text."""

    def identity(source: Source) -> str:
        return json.dumps(source.model_dump(exclude=_OF_TRAINING), sort_keys=True)

    then, now = (json.dumps(folder).removesuffix('"') for folder in move)
    wanted = identity(source), identity(source).replace(now, then)
    return [i for i, own in enumerate(getattr(manifest.data, split)) if identity(own) in wanted]


def _move(data: DataConfig, store: Store, manifest: Manifest) -> Move:
    """A config may have been copied to another folder, so that its relative paths now differ.

    That is believed if the prepared folder has moved with it, or if its text was left behind.
    """
    paths = [path for source in data.train if (path := _first_path(source)).startswith("/")]

    def has_text() -> bool:
        return any(glob.glob(PLACEHOLDER.sub("*", split_archive(path)[0])) for path in paths)

    def serves(move: Move) -> bool:
        return all(_listed(manifest, "train", source, move) for source in data.train)

    if not paths or serves(("", "")):
        return "", ""
    for then, now in filter(serves, _possible_moves(paths[0], manifest)):
        has_moved_too = manifest.place.replace(then, now, 1) == store.root != manifest.place
        if has_moved_too or (os.path.isdir(now) and not has_text()):
            return then, now
    return "", ""


def _possible_moves(path: str, manifest: Manifest) -> Iterator[Move]:
    for source in manifest.data.train:
        then, now = _first_path(source).split("/"), path.split("/")
        while then and now and then[-1] == now[-1]:
            then, now = then[:-1], now[:-1]
            yield "/".join([*then, ""]), "/".join([*now, ""])


def _first_path(source: Source) -> str:
    return source.path or source.files[min(source.files)]
