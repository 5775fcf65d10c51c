"""A chunk of pairs: tokenised, packed and measured."""

import collections
import itertools
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex
import xxhash

from gshard_moe.config import Direction
from gshard_moe.data.batching.faults import Fault, in_wrong_script, only_markup, repairs
from gshard_moe.data.batching.packing import pack_for
from gshard_moe.data.tokenizers.protocol import Tokenizer
from gshard_moe.data.tokenizers.vocabulary import Vocabulary

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_ASCII_MARKS = b" \t!\"#%&'()*,-./:;?@[\\]_`{}"  # symbols, such as + and $, carry meaning
_OTHER_MARK = regex.compile(
    r"[[\p{P}\p{Z}\p{Cc}\p{Default_Ignorable_Code_Point}\u00b4\u02bc]--\p{ASCII}]", regex.VERSION1
)


class Job(NamedTuple):
    """What all the chunks of one bitext share."""

    direction: Direction
    tag: str | None
    row_length: int
    scripts: Sequence[tuple[str, ...]]  # of each side
    in_xml: bool


class Chunk(NamedTuple):
    rows_R2L: np.ndarray
    counts: collections.Counter[str]
    hash_N: np.ndarray  # of each pair, with its direction
    wording_N2: np.ndarray  # of `wording_hashes`
    length_N2: np.ndarray  # in characters
    flag_N: np.ndarray  # of `Fault`s


def tokenize_chunk(job: Job, vocabulary: Vocabulary, given: Sequence[Sequence[str]]) -> Chunk:
    """`given` has the sources and the targets."""
    sides = [vocabulary.normalized(texts) for texts in given]
    length_N2 = np.stack([np.fromiter(map(len, texts), int) for texts in sides], axis=1)
    is_filled_N = length_N2.min(1) > 0
    line_F = np.flatnonzero(is_filled_N)  # F counts the pairs without an empty side
    texts = [list(itertools.compress(side, is_filled_N.tolist())) for side in sides]
    ids = vocabulary.encode_normalized(job.direction, texts[0], texts[1], job.row_length, job.tag)
    is_long_F = vocabulary.pair_length(ids[0].length_N, ids[1].length_N) > job.row_length
    kept_sources, kept_targets = (side.take(np.flatnonzero(~is_long_F)) for side in ids)
    rows_R2L = pack_for(vocabulary, kept_sources, kept_targets, job.row_length)

    counts = collections.Counter(rows=len(rows_R2L), pairs=len(kept_sources))
    flag_N = np.zeros(len(is_filled_N), np.uint8)
    for i, name in enumerate(["source", "target"]):
        tokens = _token_counts(ids[i].token_T, getattr(vocabulary, name))
        if vocabulary.is_joined and name == "source":  # the prompt is not the corpus's text
            empty = vocabulary.framed_sources(job.direction, [""], job.tag).token_T
            framing = _token_counts(empty, vocabulary.source)
            tokens = {kind: max(n - len(ids[0]) * framing[kind], 0) for kind, n in tokens.items()}
        counts.update({f"{name}_{kind}": count for kind, count in tokens.items()})
        counts[f"{name}_characters"] = int(length_N2[line_F, i].sum())
        for line, fault in _repair(sides[i], given[i], job, vocabulary).items():
            flag_N[line] |= fault.value
        flag_N[in_wrong_script(sides[i], job.scripts[i])] |= Fault.wrong_script.value
        flag_N[only_markup(sides[i])] |= Fault.markup.value
    hash_N2 = np.stack([hashes(texts) for texts in sides], axis=1)
    wording_N2 = np.stack([wording_hashes(texts) for texts in sides], axis=1)
    if job.direction.source:  # a language model's long lines fill several rows
        flag_N[line_F[is_long_F]] |= Fault.too_long.value
        flag_N[hash_N2[:, 0] == hash_N2[:, 1]] |= Fault.copies.value
    flag_N[~is_filled_N] = Fault.empty.value
    length_N2 = np.minimum(length_N2, 65535).astype(np.uint16)
    hash_N = hash_N2[:, 0] * _MIXER + hash_N2[:, 1] + hashes([str(job.direction)])
    return Chunk(rows_R2L, counts, hash_N, wording_N2, length_N2, flag_N)


def chunk_wordings(job: Job, vocabulary: Vocabulary, given: Sequence[Sequence[str]]) -> np.ndarray:
    """The `wording_N2` of `tokenize_chunk`, without the rest of its work."""
    sides = [vocabulary.normalized(texts) for texts in given]
    for texts, raw in zip(sides, given, strict=True):
        _repair(texts, raw, job, vocabulary)
    return np.stack([wording_hashes(texts) for texts in sides], axis=1)


def _repair(
    texts: list[str], given: Sequence[str], job: Job, vocabulary: Vocabulary
) -> dict[int, Fault]:
    """Makes the normalised `texts` what `clean` would leave, as lines are judged in that form.

    Garbling shows only in the `given` text, whose invisible characters stand for bytes.
    """
    found = repairs(given, job.in_xml)
    for line, (text, _) in found.items():
        [texts[line]] = vocabulary.normalized([text])
    return {line: fault for line, (_, fault) in found.items()}


def _token_counts(token_T: np.ndarray, tokenizer: Tokenizer) -> dict[str, int]:
    stand_ins, textless = set(tokenizer.byte_ids()), set(tokenizer.textless())
    count_V = np.bincount(token_T, minlength=tokenizer.size)[: tokenizer.size]
    count_V[list(textless - stand_ins)] = 0  # marks are no text
    return {
        "tokens": int(count_V.sum()),
        "bytes": int(count_V[list(stand_ins - textless)].sum()),
        "unknown": int(count_V[list(stand_ins & textless)].sum()),
    }


def hashes(texts: Sequence[str]) -> np.ndarray:
    """A 64-bit hash of each text, ignoring letter case."""
    encoded = map(str.encode, map(str.lower, texts))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(texts))


def wording_hashes(texts: Sequence[str]) -> np.ndarray:
    """Like `hashes`, but also ignoring Unicode form, invisible marks, spaces and punctuation."""
    whole = "\n".join(texts)
    if not whole.isascii():
        lines = _without_other_marks(whole).split("\n")
        whole = "\n".join(unicodedata.normalize("NFKC", line) for line in lines)
    wordings = whole.casefold().encode().translate(None, _ASCII_MARKS).split(b"\n")
    return np.fromiter(map(xxhash.xxh3_64_intdigest, wordings), np.uint64, len(texts))


def _without_other_marks(text: str) -> str:
    """Removes `_OTHER_MARK`. Testing each distinct character once beats a substitution."""
    code_T = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    is_kept_U = np.bincount(code_T) > 0  # U counts code points
    for code in np.flatnonzero(is_kept_U).tolist():
        is_kept_U[code] = not _OTHER_MARK.match(chr(code))
    return code_T[is_kept_U.take(code_T)].tobytes().decode("utf-32-le")
