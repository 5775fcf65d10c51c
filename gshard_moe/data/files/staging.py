"""Text in the form that all later steps read: blocks of clean lines, which any worker can fetch.

A recipe reads a part of a source, and writes such pieces. Its note outlives them: it tells how many
lines they have, so a source is not read again until its text is needed.
"""

import collections
import dataclasses
import functools
import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gshard_moe.data.files.archives import File
from gshard_moe.data.files.contents import Contents
from gshard_moe.data.files.download import is_url
from gshard_moe.data.files.lines import INVALID
from gshard_moe.data.workers import Workspace, concurrently
from gshard_moe.errors import UserError
from gshard_moe.storage.objects import Store, short_digest

log = logging.getLogger(__name__)

STAGED, NOTES = "staged", "notes"  # folders of the store
MOST_SAMPLED = 900

_VERSION = 1
_SAMPLED_CHARACTERS = 400
_LONG_LINES = 20_000
_HEAVY_BYTES = 16 << 20  # fewer are read before workers would have started


class Recipe(NamedTuple):
    """How to make some pieces. It is sent to a worker, so all of it must pickle."""

    inputs: Any  # JSON that changes whenever the pieces would
    write: Callable[["Draft"], Any]  # returns a summary, as JSON
    size: float = 0  # of its input, in bytes
    files: Sequence[File] = ()  # that it reads

    @property
    def key(self) -> str:
        return short_digest([_VERSION, self.inputs])

    @property
    def head_lines(self) -> int:
        """The lines at the start of its input that belong to an earlier span."""
        return sum(file.span.head_lines for file in self.files if file.span)

    def run(self, store: Store) -> dict[str, Any]:
        draft = Draft(store, self.key)
        summary = self.write(draft)
        texts = {label: text.finish() for label, text in draft.texts.items()}
        for file in self.files:
            file.require_unchanged()
        lines = sum(file.own_lines() for file in self.files)
        note = {"summary": summary, "texts": texts, "lines": lines}
        for folder in STAGED, NOTES:
            store.put_json(f"{folder}/{self.key}", note)
        return json.loads(json.dumps(note))


class Draft:
    """The pieces that a recipe is writing, each under a label."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key
        self.texts: dict[str, _PieceWriter] = {}

    def __getitem__(self, label: str) -> "_PieceWriter":
        if label not in self.texts:
            self.texts[label] = _PieceWriter(self._store, _address(self._key, label))
        return self.texts[label]


class _PieceWriter:
    def __init__(self, store: Store, address: str) -> None:
        self._store, self._address = store, address
        self._digest = hashlib.sha256()
        self._blocks: list[int] = []
        self._invalid: list[int] = []
        self._sample: dict[int, str] = {}
        self._count, self._stride = 0, 1
        self._has_places = False

    def add(self, lines: Sequence[str], place_N3: np.ndarray | None = None) -> None:
        """Writes one block. A place is a record's number, its file's number, and its line."""
        if not lines:
            return
        text = "\n".join([*lines, ""])
        if INVALID in text:
            self._invalid += [i for i, line in enumerate(lines, self._count) if INVALID in line]
        self._digest.update(content := text.encode())
        self._store.put_packed(name := f"{self._address}.{len(self._blocks)}", content)
        if place_N3 is not None:
            self._store.put_packed(f"{name}.places", place_N3.astype("<u4").tobytes())
            self._has_places = True
        self._blocks.append(len(lines))
        self._add_to_sample(lines)
        self._count += len(lines)

    def _add_to_sample(self, lines: Sequence[str]) -> None:
        for i in range(-self._count % self._stride, len(lines), self._stride):
            if lines[i]:
                self._sample[self._count + i] = lines[i][:_SAMPLED_CHARACTERS]
        while len(self._sample) > MOST_SAMPLED:
            self._stride *= 3  # odd, so that both kinds are sampled where two kinds alternate
            self._sample = {i: text for i, text in self._sample.items() if i % self._stride == 0}

    def finish(self) -> list[Any]:
        name = _sample_name(self._address, self._count)
        self._store.put_json(name, list(self._sample.items()))
        contents = Contents.of(list(self._sample.values()))
        return [self._blocks, self._digest.hexdigest(), contents, self._has_places, self._invalid]


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """Consecutive lines of one side. If a block is gone or damaged, the recipe is run again."""

    store: Store
    recipe: Recipe
    address: str
    names: Sequence[str]  # of the user's files
    first_line: int  # to add to its own line numbers
    blocks: Sequence[int]  # the number of lines in each
    digest: str
    contents: Contents
    has_places: bool
    invalid: Sequence[int]  # the lines that were not valid Unicode

    @property
    def lines(self) -> int:
        return sum(self.blocks)

    def block(self, number: int) -> tuple[list[str], np.ndarray]:
        """Its lines, and the place of each."""
        return self.text(number).decode().split("\n")[:-1], self.places(number)

    def text(self, number: int) -> bytes:
        """A block's lines in UTF-8, each with its end."""
        return self._fetch(f"{self.address}.{number}")

    def places(self, number: int) -> np.ndarray:
        if self.has_places:
            return np.frombuffer(self._fetch(f"{self.address}.{number}.places"), "<u4").reshape(
                -1, 3
            )
        place_N3 = np.zeros((self.blocks[number], 3), np.uint32)
        place_N3[:, 2] = sum(self.blocks[:number]) + 1 + np.arange(len(place_N3))
        return place_N3

    def located(self, place_3: np.ndarray) -> dict[str, Any]:
        """The user's file and line."""
        return {"file": self.names[place_3[1]], "line": self.first_line + int(place_3[2])}

    def read(self) -> Iterator[tuple[list[str], np.ndarray]]:
        return map(self.block, range(len(self.blocks)))

    def sample(self) -> dict[int, str]:
        return dict(json.loads(self._fetch(_sample_name(self.address, self.lines))))

    def _fetch(self, name: str) -> bytes:
        if (content := self.store.get_packed(name)) is None:
            self.recipe.run(self.store)
            content = self.store.get_needed(name)
        return content


class Staged(NamedTuple):
    """What a recipe has made."""

    store: Store
    recipe: Recipe
    note: dict[str, Any]
    lines_before: int  # in the earlier spans of its file

    @property
    def summary(self) -> Any:
        return self.note["summary"]

    @property
    def labels(self) -> list[str]:
        return list(self.note["texts"])

    def piece(self, label: str, names: Sequence[str], first_line: int = 0) -> Piece:
        blocks, digest, contents, *rest = self.note["texts"][label]
        where = self.store, self.recipe, _address(self.recipe.key, label), names, first_line
        return Piece(*where, blocks, digest, Contents(*contents), *rest)


def stage(space: Workspace, recipes: Sequence[Recipe]) -> list[Staged]:
    """Runs those that have no note yet. The spans of a file must come together, in order."""
    notes = _notes(space, recipes, NOTES)
    found, lines = [], 0
    for recipe in recipes:
        lines_before = lines if recipe.head_lines else 0
        try:
            note = next(notes)
        except UserError as error:
            raise _with_lines_moved(error, lines_before - recipe.head_lines) from None
        found.append(Staged(space.store, recipe, note, lines_before))
        lines = lines_before + note["lines"]
    return found


def restage(space: Workspace, pieces: Sequence[Piece]) -> None:
    """Brings back the text of pieces once, before many workers would each do so."""
    recipes = {piece.recipe.key: piece.recipe for piece in pieces}
    collections.deque(_notes(space, list(recipes.values()), STAGED), 0)


Change = Callable[[list[str], np.ndarray, int], tuple[list[str], np.ndarray]]


def changed(space: Workspace, changes: Sequence[tuple[Piece, Any, Change]]) -> list[Piece]:
    """New pieces from old ones, each with a key for its change.

    That gets a block's lines, their places, and the index of the first. It returns the first two.
    """
    recipes = [
        Recipe([piece.address, key], functools.partial(_change, piece, change), 100 * piece.lines)
        for piece, key, change in changes
    ]
    pairs = zip(changes, stage(space, recipes), strict=True)
    return [made.piece("text", old.names, old.first_line) for (old, _, _), made in pairs]


def _change(piece: Piece, change: Change, draft: Draft) -> None:
    text, first = draft["text"], 0
    for lines, place_N3 in piece.read():
        text.add(*change(lines, place_N3, first))
        first += len(lines)


def _notes(space: Workspace, recipes: Sequence[Recipe], folder: str) -> Iterator[dict[str, Any]]:
    store, keys = space.store, [recipe.key for recipe in recipes]
    stored = concurrently(store.get_json, [f"{folder}/{key}" for key in keys], store.is_remote)
    notes = dict(zip(keys, stored, strict=True))
    missing = {key: recipe for key, recipe in zip(keys, recipes, strict=True) if not notes[key]}
    if any(is_url(file.name) for recipe in missing.values() for file in recipe.files):
        space = space._replace(client=None)  # only this machine has the download
    is_heavy = len(missing) > 1 and sum(recipe.size for recipe in missing.values()) > _HEAVY_BYTES
    made = space.map(functools.partial(Recipe.run, store=store), missing.values(), is_heavy)
    for done, key in enumerate(keys, 1):
        notes[key] = notes[key] or next(made)
        if is_heavy:
            log.info("Reading text", extra={"progress": (done, len(keys))})
        yield notes[key]


def _with_lines_moved(error: UserError, shift: int) -> UserError:
    """A reader counts from the start of its span."""
    if not shift:
        return error
    message = re.sub(r"(?<=, line )\d+", lambda n: str(int(n[0]) + shift), str(error), count=1)
    return type(error)(message)


def _sample_name(address: str, lines: int) -> str:
    """That of a long piece is kept with the notes, as it costs far less than reading it again."""
    return f"{address.replace(STAGED, NOTES) if lines > _LONG_LINES else address}.sample"


def _address(key: str, label: str) -> str:
    return f"{STAGED}/{key}.{label}"
