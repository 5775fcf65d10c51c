"""Plain text with a file for each language, named by a pattern such as `train.{pair}.{lang}.gz`.

For translation the files are line-aligned. A language model reads a single file.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from gshard_moe.config import DataConfig, Direction, Source
from gshard_moe.data.files.archives import File
from gshard_moe.data.files.download import missing
from gshard_moe.data.files.lines import INNER_RETURN, NOT_UNICODE, one_line_each, raw_lines
from gshard_moe.data.files.patterns import (
    PLACEHOLDER,
    both_orders,
    files_named,
    fill,
    values_found,
    wildcard_values,
)
from gshard_moe.data.files.staging import Draft, Recipe, changed, stage
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.data.formats.readers import OpenSource, SkippedRows
from gshard_moe.data.formats.record_files import has_record_format
from gshard_moe.data.formats.sgm import is_sgm, sgm_recipe
from gshard_moe.data.workers import Workspace, concurrently
from gshard_moe.errors import UserError
from gshard_moe.storage.buckets import is_in_bucket

Found = TypeVar("Found")
Group = Sequence[File]  # that are aligned: a source, a target, and any further references

_CHUNKS_IN_BLOCK = 4


class LanguageFiles(OpenSource):
    """A source with a file for each language, or with several that a `*` names."""

    has_exact_names = True

    def __init__(self, source: Source, config: DataConfig, space: Workspace) -> None:
        super().__init__(space)
        self.source, self.checksums = source, config.checksums
        self._splits = not config.join_files
        self._is_lenient = source.bad_rows == "skip"
        self._is_remote = any(map(is_in_bucket, [str(source), *source.files.values()]))

    def languages(self) -> set[str]:
        if not (path := self.source.path):
            return set(self.source.files)
        words = values_found(path, "lang", self.checksums)
        # Where `{pair}` confirms a language, any word will do.
        return set(words) if "{pair}" in path else self._languages_among(words)

    def _name(self, pair: Direction, language: str) -> str:
        path = self.source.path
        return fill(path, pair, language) if path else self.source.files[language]

    def _read(
        self, found: Mapping[Direction, tuple[Sequence[str], Sequence[Group]]]
    ) -> dict[Direction, list[TextFile]]:
        """Stages all the files at once. A direction comes with the name of each of its sides."""
        groups = [group for _, own in found.values() for group in own]
        plans = concurrently(self._recipes, groups, self._is_remote)
        staged = iter(stage(self.space, [one for plan in plans for own in plan for one in own]))
        aligned = []
        for group, plan in zip(groups, plans, strict=True):
            sides = []
            for i, (file, recipes) in enumerate(zip(group, plan, strict=True)):
                made = list(itertools.islice(staged, len(recipes)))
                for label in made[0].labels[: None if i else 1]:  # SGM may hold several references
                    pieces = [own.piece(label, [file.name], own.lines_before) for own in made]
                    sides.append(TextFile(file.name, [pieces]))
            require_equal_lengths(sides)
            aligned.append(without_invalid(sides, self) if self._is_lenient else sides)
        remaining = iter(aligned)
        return {
            direction: self._joined(names, list(itertools.islice(remaining, len(own))))
            for direction, (names, own) in found.items()
        }

    def _joined(self, names: Sequence[str], shards: Sequence[Sequence[TextFile]]) -> list[TextFile]:
        """Each side of all the shards together."""
        if len(shards) == 1:
            return list(shards[0])
        if len({len(sides) for sides in shards}) > 1:
            raise UserError(f"The files {names[1]} differ in their number of references.")
        joined = []
        for i, side in enumerate(zip(*shards, strict=True)):
            text = TextFile(names[min(i, len(names) - 1)], [shard.pieces for shard in side])
            joined.append(text if self._splits else TextFile(text.name, [text.pieces]))
        return joined

    def _recipes(self, group: Group) -> list[list[Recipe]]:
        """Those of each file."""
        encoding, lenient = self.source.encoding, self._is_lenient
        in_sgm = [file for file in group if is_sgm(file, encoding)]

        def of_lines(file: File) -> Recipe:
            write = functools.partial(_stage_file, file, encoding, lenient)
            return Recipe(["lines", file.stamp, encoding, lenient], write, file.size, [file])

        def of_file(file: File) -> list[Recipe]:
            if file in in_sgm:
                return [sgm_recipe(file, in_sgm[0], encoding, lenient)]
            return list(map(of_lines, file.spans(encoding) if self._splits else [file]))

        return list(map(of_file, group))


class AlignedFiles(LanguageFiles):
    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[TextFile]]:
        found = concurrently(self._find, directions, self._is_remote)
        return self._read({d: own for d, own in zip(directions, found, strict=True) if own})

    def why_not(self, direction: Direction) -> str:
        if self.source.path is None:
            return f"its 'files' are in {', '.join(self.source.files)}"
        names = self._names(direction, direction)
        absent = (name for name in names if not files_named(name, self.checksums))
        return f"no file {missing(' or '.join(absent))}"

    def _names(self, direction: Direction, pair: Direction) -> list[str]:
        sides = [self._name(pair, language) for language in direction]
        return sides + [fill(name, pair, direction.target) for name in self.source.references]

    def _find(self, direction: Direction) -> tuple[list[str], list[Group]] | None:
        if self.source.files and not self.source.files.keys() >= set(direction):
            return None
        for pair in both_orders(str(self.source), direction, self.checksums):
            names = self._names(direction, pair)
            files = [files_named(name, self.checksums) for name in names]
            if all(files):
                return names, _paired(names, files)
            # `train.en` alone says nothing about de-en, but `train.de-en.en` lacks its partner.
            per_pair = set(PLACEHOLDER.findall(self.source.path or "")) - {"lang"}
            if self.source.files or all(files[:2]) or (per_pair and any(files)):
                name = missing(names[files.index([])])
                raise UserError(f"No file {name}, which {direction} needs.")
        return None


class MonolingualFiles(LanguageFiles):
    def __init__(self, source: Source, config: DataConfig, space: Workspace) -> None:
        if source.format or source.options or source.references or has_record_format(str(source)):
            raise UserError(f"A language model reads plain text or TFDS, and {source} is neither.")
        super().__init__(source, config, space)

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[TextFile]]:
        found = for_each_language(self.source, directions, self._find)
        named = {d: ([self._name(d, d.target)], [[x] for x in own]) for d, own in found.items()}
        return {direction: [text, text] for direction, (text, *_) in self._read(named).items()}

    def why_not(self, direction: Direction) -> str:
        if self.source.files:
            return f"it has no language '{direction.target}'"
        return f"no file {missing(self._name(direction, direction.target))}"

    def _find(self, direction: Direction) -> tuple[File, ...]:
        if self.source.files and direction.target not in self.source.files:
            return ()
        return tuple(files_named(self._name(direction, direction.target), self.checksums))


def for_each_language(
    source: Source, directions: Sequence[Direction], find: Callable[[Direction], Found]
) -> dict[Direction, Found]:
    """What `find` gives for each language of a language model. Each must have its own text."""
    found = {direction: own for direction in directions if (own := find(direction))}
    if len(set(found.values())) < len(found):
        raise UserError(
            f"{source} would stand for several languages. Put {{lang}} in its path, or "
            "give it 'directions'."
        )
    return found


def stage_lines(name: str, blocks: Iterator[list[str]], draft: Draft, head: int = 0) -> None:
    """Stages the `raw_lines` of a file, apart from the first `head`."""
    text, count, returns = draft["text"], 0, 0
    while group := list(itertools.islice(blocks, _CHUNKS_IN_BLOCK)):
        lines = list(itertools.chain.from_iterable(group))
        lines, head = lines[head:], max(head - len(lines), 0)
        cleaned = one_line_each(lines)
        if cleaned != lines and "\r" in (whole := "\n".join(lines)):
            returns += len(INNER_RETURN.findall(whole))
        text.add(cleaned)
        count += len(lines)
    if returns >= max(count, 1):
        raise UserError(
            f"{name} has {count:,} lines, and {returns:,} carriage returns within them, so "
            "it is unclear where a sentence ends. Save it with one kind of line end."
        )


def without_invalid(sides: Sequence[TextFile], source: OpenSource) -> list[TextFile]:
    """Skips in all sides a line that is invalid in any, and notes it in the open `source`."""
    in_order = sorted(sides, key=lambda side: side.name)  # as de-en and en-de share their rows
    culprits = {
        first + i: side
        for side in in_order
        for first, own in side.numbered_pieces()
        for i in own.invalid
    }
    skipped_K = np.array(sorted(culprits), int)

    def listing() -> Iterator[dict[str, Any]]:
        return (culprits[i].place(i) | {"reason": NOT_UNICODE} for i in sorted(culprits))

    key = " ".join(side.pieces[0].address for side in in_order)
    source.skipped[key] = SkippedRows(sides[0].lines, len(culprits), listing)
    changes = []
    for first, piece in (own for side in sides for own in side.numbered_pieces()):
        own_K = skipped_K[(first <= skipped_K) & (skipped_K < first + piece.lines)] - first
        if own := own_K.tolist():
            changes.append((piece, ["without", own], functools.partial(_without, own_K)))
    new = dict(zip((own[0] for own in changes), changed(source.space, changes), strict=True))
    return [side.with_pieces(lambda piece: new.get(piece, piece)) for side in sides]


def require_equal_lengths(sides: Sequence[TextFile]) -> None:
    first = sides[0]
    for side in sides:
        if side.lines != first.lines:
            raise UserError(
                f"{first.name} has {first.lines} lines but {side.name} has {side.lines}. "
                "Line n of one must translate line n of the other."
            )


def _stage_file(file: File, encoding: str | None, lenient: bool, draft: Draft) -> None:
    blocks = raw_lines(file.chunks(), file.name, encoding, lenient)
    stage_lines(file.name, blocks, draft, file.span.head_lines if file.span else 0)


def _paired(names: Sequence[str], files: Sequence[Sequence[File]]) -> list[Group]:
    """The shards that belong together: those for which each `*` stands for the same."""
    if all(len(own) == 1 for own in files):
        return [[file for [file] in files]]
    shards = [
        {wildcard_values(name, file): file for file in own}
        for name, own in zip(names, files, strict=True)
    ]
    for own, (name, other) in itertools.product(shards, zip(names, shards, strict=True)):
        if lone := own.keys() - other.keys():
            raise UserError(
                f"{own[min(lone)].name} has no partner among the files {name}. A `*` must stand "
                "for the same text in the names of both."
            )
    return [[own[values] for own in shards] for values in shards[0]]


def _without(
    skipped_K: np.ndarray, lines: list[str], place_N3: np.ndarray, first: int
) -> tuple[list[str], np.ndarray]:
    is_kept_N = ~np.isin(first + np.arange(len(lines)), skipped_K)
    return list(itertools.compress(lines, is_kept_N.tolist())), place_N3[is_kept_N]
