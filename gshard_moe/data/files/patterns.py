"""Names with placeholders, such as `train.{pair}.{lang}.gz`."""

import glob
import re
from collections.abc import Mapping
from pathlib import Path

from etils import epath

from gshard_moe.config import Direction
from gshard_moe.data.files import archives
from gshard_moe.data.files.download import is_downloaded, is_url, split_archive
from gshard_moe.errors import UserError

PLACEHOLDER = re.compile(r"\{(lang|pair|src|tgt)\}")

_CODE = r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{2,8})*"
# Suffixes that stand beside a corpus, and are not its languages.
_EXTENSIONS = re.compile(
    "bak|bin|bpe|bz2|csv|gz|hyp|id[sx]|log|md|old|out|raw|ref|spm|tc|tm[px]|tok|tsv|txt|xml|xz|zip|zst"
)


def has_placeholder(pattern: str) -> bool:
    return bool(PLACEHOLDER.search(pattern))


def fill(pattern: str, pair: Direction, language: str = "") -> str:
    values = {"lang": language, "pair": "-".join(pair), "src": pair.source, "tgt": pair.target}
    return PLACEHOLDER.sub(lambda match: values[match[1]], pattern)


def both_orders(
    pattern: str, direction: Direction, checksums: Mapping[str, str]
) -> list[Direction]:
    """Files named for de-en also serve en-de. What is already downloaded comes first."""
    pairs = direction, Direction(direction.target, direction.source)
    return sorted(pairs, key=lambda p: not is_downloaded(fill(pattern, p, p.source), checksums))


def values_found(pattern: str, name: str) -> set[str]:
    """What the placeholder `name` stands for in the files that there are."""
    parts = PLACEHOLDER.split(pattern)
    literals, names = parts[::2], parts[1::2]
    if name not in names:
        return set()
    # Where `{pair}` confirms a language, any code will do.
    paired = name == "lang" and "pair" in names
    code = r"[\w-]+?" if paired else _CODE
    groups = [f"({code if own == name else '[^/]+?'})" for own in names]
    pieces = (re.escape(literal).replace(r"\*", "[^/]*") for literal in literals)
    regex = re.compile("".join(a + b for a, b in zip(pieces, [*groups, ""], strict=True)))
    found = set()
    for path in matching([part for literal in literals for part in literal.split("*")]):
        if match := regex.fullmatch(path):
            values = dict(zip(names, match.groups(), strict=True))
            value = values[name]
            if (
                f"-{value}-" in f"-{values['pair']}-"
                if paired
                else not _EXTENSIONS.fullmatch(value)
            ):
                found.add(value)
    return found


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
