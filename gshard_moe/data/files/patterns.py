"""Names with placeholders, such as `train.{pair}.{lang}.gz`."""

import functools
import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path

from gshard_moe.config import Direction
from gshard_moe.data.files.archives import File, members
from gshard_moe.data.files.download import find_file, is_downloaded, is_url, split_archive
from gshard_moe.data.workers import concurrently
from gshard_moe.errors import UserError
from gshard_moe.storage import buckets

PLACEHOLDER = re.compile(r"\{(lang|pair|src|tgt)\}")

_GAP = "\0"  # stands for a wildcard, as no path can contain it
_CODE = r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{2,8})*"
# Suffixes that stand beside a corpus. Some are also the codes of languages.
_EXTENSIONS = re.compile(
    "bak|bin|bpe|bz2|csv|gz|hyp|id[sx]|log|md|old|out|raw|ref|sgm|spm|tc|tm[px]|tok|tsv|txt|xml|xz|zip|zst"
)


def has_placeholder(pattern: str) -> bool:
    return bool(PLACEHOLDER.search(pattern))


def fill(pattern: str, pair: Direction, language: str = "") -> str:
    values = {"lang": language, "pair": "-".join(pair), "src": pair.source, "tgt": pair.target}
    return PLACEHOLDER.sub(lambda match: values[match[1]], pattern)


def both_orders(
    pattern: str, direction: Direction, checksums: Mapping[str, str]
) -> list[Direction]:
    """The direction and its reverse, as files named for de-en also serve en-de.

    Once the files of one are downloaded, the server is not asked for the other's.
    """
    pairs = direction, Direction(direction.target, direction.source)
    downloaded = [p for p in pairs if is_downloaded(fill(pattern, p, p.source), checksums)]
    return downloaded or list(pairs)


def values_found(pattern: str, name: str, checksums: Mapping[str, str]) -> dict[str, str]:
    """The values that the placeholder `name` has in existing files, each with one such file."""
    parts = PLACEHOLDER.split(pattern)
    literals, names = parts[::2], parts[1::2]
    if name not in names:
        return {}
    paired = name == "lang" and "pair" in names
    code = r"[\w-]+?" if name == "lang" else _CODE
    groups = [f"({code if own == name else '[^/]+?'})" for own in names]
    pieces = (re.escape(literal).replace(r"\*", "[^/]*") for literal in literals)
    regex = re.compile("".join(a + b for a, b in zip(pieces, [*groups, ""], strict=True)))
    found = {}
    for path in matching(_with_gaps(_GAP.join(literals)).split(_GAP), checksums):
        if match := regex.fullmatch(path):
            values = dict(zip(names, match.groups(), strict=True))
            if not paired or f"-{values[name]}-" in f"-{values['pair']}-":
                found[values[name]] = path
    return found


def why_no_language(word: str) -> str | None:
    """Why a part of a file's name is not taken for a language, or None if it is."""
    if not re.fullmatch(_CODE, word):
        return "no language code"
    return "a usual suffix; if it is a language, name it" if _EXTENSIONS.fullmatch(word) else None


def files_named(name: str, checksums: Mapping[str, str]) -> list[File]:
    """The files that match `name`, in which `*` is a wildcard."""
    is_plain = "*" not in name or Path(name).exists()
    names = [name] if is_plain else matching(_with_gaps(name).split(_GAP), checksums)
    find = functools.partial(find_file, checksums=checksums)
    return list(filter(None, concurrently(find, names, buckets.is_in_bucket(name))))


def wildcard_values(pattern: str, file: File) -> tuple[str, ...]:
    """What each `*` of the pattern stands for in the name of a file that it matches."""
    literals = _with_gaps(pattern).split(_GAP)
    match = re.fullmatch("([^/]*)".join(map(re.escape, literals)), file.name)
    return match.groups() if match else (file.name,)


def matching(literals: list[str], checksums: Mapping[str, str]) -> list[str]:
    """The paths that consist of these literal parts with a wildcard between each two."""
    outer, inner = split_archive(_GAP.join(literals))
    paths = _listed(outer.split(_GAP)) if _GAP in outer or inner is None else [outer]
    if inner is None:
        return paths
    regex = re.compile("[^/]*".join(map(re.escape, inner.split(_GAP))))
    archives = [file for path in paths if (file := find_file(path, checksums))]
    return [
        f"{archive.name}/{name}"
        for archive in archives
        for name in sorted(members(archive.blob))
        if regex.fullmatch(name)
    ]


def _with_gaps(name: str) -> str:
    """Replaces each `*` with `_GAP`, except in a folder that really has a `*` in its name."""
    starred = (match.end() for match in re.finditer(r"\*[^/]*/", name))
    end = max((end for end in starred if os.path.isdir(name[:end])), default=0)
    return name[:end] + name[end:].replace("*", _GAP)


def _listed(literals: list[str]) -> list[str]:
    if is_url(literals[0]):
        raise UserError(f"Cannot list the files at {literals[0]}; name each direction and file.")
    pattern = "*".join(map(glob.escape, literals))
    if not buckets.is_in_bucket(pattern):
        return sorted(glob.glob(pattern))
    bucket, rest = buckets.split_bucket(pattern)
    with buckets.explaining_buckets():
        return sorted(map(str, buckets.bucket_path(bucket).glob(rest)))
