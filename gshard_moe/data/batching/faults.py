"""What can be wrong with a single pair. The token cache keeps a byte of these flags for each."""

import enum
import re
from collections.abc import Sequence

import numpy as np
import regex

_LETTER = regex.compile(r"\p{L}")
_TAGS_ALONE = re.compile(r"(<[/?!]?[A-Za-z][^<>]*>\s*)+")
_BLOCK = 1 << 20


class Fault(enum.IntFlag):
    """Named as in the output of `check`."""

    empty = enum.auto()
    too_long = enum.auto()
    duplicates = enum.auto()
    copies = enum.auto()
    wrong_script = enum.auto()
    markup = enum.auto()
    entities = enum.auto()
    garbled = enum.auto()


def in_wrong_script(texts: Sequence[str], scripts: Sequence[str]) -> list[int]:
    """The places of the texts that have letters, but none in any of `scripts`."""
    try:
        expected = regex.compile("|".join(rf"\p{{Script={name}}}" for name in scripts)).search
    except regex.error:  # a script that Unicode does not name
        return []
    if "Latn" in scripts:  # a shortcut for most lines
        unsure = (i for i, text in enumerate(texts) if not (text.isascii() or expected(text)))
    else:
        unsure = (i for i, text in enumerate(texts) if not expected(text))
    return [i for i in unsure if _LETTER.search(texts[i])]


def only_markup(texts: Sequence[str]) -> list[int]:
    """The places of the texts that are nothing but tags, as between the speeches of Europarl."""
    if "<" not in "".join(texts):
        return []
    return [i for i, text in enumerate(texts) if _TAGS_ALONE.fullmatch(text)]


def flag_duplicates(hash_N2: np.ndarray, flag_N: np.ndarray) -> None:
    """Flags all but the first of equal pairs. It works in blocks, for the sake of memory."""
    blocks = [slice(start, start + _BLOCK) for start in range(0, len(flag_N), _BLOCK)]

    def pair_hashes(block: slice) -> np.ndarray:
        return hash_N2[block, 0] * np.uint64(0x9E3779B97F4A7C15) + hash_N2[block, 1]

    pair_N = np.empty(len(flag_N), np.uint64)
    for block in blocks:
        pair_N[block] = pair_hashes(block)
    pair_N.sort()
    repeated_R = np.unique(pair_N[1:][pair_N[1:] == pair_N[:-1]])
    is_seen_R = np.zeros(len(repeated_R), bool)
    for block in blocks:
        index_K, place_K = find_among(pair_hashes(block), repeated_R)
        is_repeat_K = np.ones(len(index_K), bool)
        place_U, first_U = np.unique(place_K, return_index=True)
        is_repeat_K[first_U] = is_seen_R[place_U]
        is_seen_R[place_U] = True
        is_repeat_K &= flag_N[block][index_K] & Fault.empty.value == 0
        flag_N[block][index_K[is_repeat_K]] |= Fault.duplicates.value


def find_among(value_N: np.ndarray, sorted_R: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the values that are in `sorted_R`, and their places there."""
    if not len(sorted_R):
        return np.zeros(0, int), np.zeros(0, int)
    place_N = np.minimum(sorted_R.searchsorted(value_N), len(sorted_R) - 1)
    index_K = np.flatnonzero(sorted_R[place_N] == value_N)
    return index_K, place_N[index_K]
