"""Names with placeholders, such as `train.{pair}.{lang}.gz`."""

import glob
import re
from pathlib import Path

from etils import epath

from gshard_moe.config import Direction
from gshard_moe.data import archives
from gshard_moe.data.download import is_url, split_archive
from gshard_moe.errors import UserError

PLACEHOLDER = re.compile(r"\{(lang|pair|src|tgt)\}")

_CODE = r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{2,8})*"
_EXTENSIONS = {
    "bak",
    "bz2",
    "csv",
    "gz",
    "ids",
    "log",
    "md",
    "tmx",
    "tsv",
    "txt",
    "xml",
    "xz",
    "zip",
}


def has_placeholder(pattern: str) -> bool:
    return bool(PLACEHOLDER.search(pattern))


def fill(pattern: str, pair: Direction, language: str = "") -> str:
    values = {"lang": language, "pair": "-".join(pair), "src": pair.source, "tgt": pair.target}
    return PLACEHOLDER.sub(lambda match: values[match[1]], pattern)


def values_found(pattern: str, name: str) -> set[str]:
    """What the placeholder `name` stands for in the files that there are."""
    parts = PLACEHOLDER.split(pattern)
    literals, names = parts[::2], parts[1::2]
    if name not in names:
        return set()
    groups = [f"({_CODE})" if i == names.index(name) else "[^/]+" for i in range(len(names))]
    pieces = (re.escape(literal).replace(r"\*", "[^/]*") for literal in literals)
    regex = "".join(a + b for a, b in zip(pieces, [*groups, ""], strict=True))
    paths = matching([part for literal in literals for part in literal.split("*")])
    return {match[1] for path in paths if (match := re.fullmatch(regex, path))} - _EXTENSIONS


def pairs_found(pattern: str) -> list[set[str]]:
    """The languages of `{src}`, of `{tgt}`, and of each `{pair}`."""
    pairs = [set(re.split("-(?=[a-z])", pair)) for pair in values_found(pattern, "pair")]
    return [values_found(pattern, "src"), values_found(pattern, "tgt"), *pairs]


def matching(literals: list[str]) -> list[str]:
    """The paths that have anything between these parts."""
    if is_url(literals[0]):
        raise UserError(f"Cannot list the files at {literals[0]}; name each direction and file.")
    archive, member = split_archive(literals[0])
    if member is not None:
        regex = "[^/]*".join(map(re.escape, [member, *literals[1:]]))
        names = archives.members(Path(archive)) if Path(archive).is_file() else []
        return sorted(f"{archive}/{name}" for name in names if re.fullmatch(regex, name))
    if not literals[0].startswith("gs://"):
        return sorted(glob.glob("*".join(map(glob.escape, literals))))
    folder, _, start = literals[0].rpartition("/")
    return sorted(map(str, epath.Path(folder).glob("*".join([start, *literals[1:]]))))
