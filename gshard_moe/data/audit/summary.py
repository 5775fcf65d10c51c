"""What is in a corpus, and what looks wrong with it."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gshard_moe.cache import cached_json
from gshard_moe.config import DataConfig, Direction
from gshard_moe.data.batching.token_cache import CachedRows
from gshard_moe.data.batching.tokenizing import hashes
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.mixture import Corpus

# Above these shares of a direction's pairs, a count becomes a warning.
_LIMITS = {
    "empty": (0.05, "have an empty side, and are skipped"),
    "too_long": (0.05, "are longer than data.row_length, and are skipped"),
    "duplicates": (0.2, "repeat an earlier one"),
    "copies": (0.1, "have the source as their target"),
    "wrong_script": (0.05, "are not in their language's script, as if the sides were swapped"),
}
_MOST_BYTES = 0.2
_BLOCK = 1 << 20


def audit(
    config: DataConfig,
    steps: int,
    corpus: Corpus,
    parts: Sequence[CachedRows],
    held_out: Mapping[str, Sequence[Bitext]],
) -> dict[str, Any]:
    """The summary that `check --json` prints."""
    shares = corpus.shares([part.counts["pairs"] for part in parts])
    rows_per_pair = sum(
        s * len(p) / p.counts["pairs"] for s, p in zip(shares, parts, strict=True) if s
    )
    drawn = steps * config.batch_rows / rows_per_pair if rows_per_pair else 0
    totals: dict[Direction, Any] = collections.defaultdict(collections.Counter)
    stretches: dict[Direction, list[dict[str, Any]]] = collections.defaultdict(list)
    for bitext, part, share in zip(corpus, parts, shares, strict=True):
        totals[bitext.direction].update(part.counts, train=bitext.size, share=share)
        stretches[bitext.direction] += [
            {"file": bitext.origin, "first": first, "last": last} for first, last in part.misaligned
        ]
    for split, bitexts in held_out.items():
        for bitext, leaked in zip(bitexts, _leaks(parts, bitexts), strict=True):
            if bitext.direction in totals:
                totals[bitext.direction].update({split: bitext.size, f"{split}_leaked": leaked})

    directions = {
        str(d): _entry(n, drawn) | {"misaligned": stretches[d]} for d, n in totals.items()
    }
    warnings = [f"{d}: {text}" for d in totals for text in _warnings(directions[str(d)], d)]
    for split, bitexts in held_out.items():
        if bitexts and (missing := totals.keys() - {b.direction for b in bitexts}):
            warnings.append(f"data.{split} has no text for {', '.join(sorted(map(str, missing)))}.")
    return {"directions": directions, "warnings": warnings}


def _entry(n: Mapping[str, Any], drawn: float) -> dict[str, Any]:
    entry = {key: n[key] for key in ("train", "dev", "test", *_LIMITS, "dev_leaked", "test_leaked")}
    entry |= {"share": n["share"], "epochs": drawn * n["share"] / max(n["pairs"], 1)}
    for side in "source", "target":
        tokens = n[f"{side}_tokens"]
        entry[side] = {
            "mean_tokens": tokens / max(n["train"] - n["empty"], 1),
            "tokens_per_character": tokens / max(n[f"{side}_characters"], 1),
            "byte_fallback": n[f"{side}_bytes"] / max(tokens, 1),
        }
    return entry


def _warnings(entry: Mapping[str, Any], direction: Direction) -> Iterator[str]:
    unit = "pairs" if direction.source else "lines"
    stretches = entry["misaligned"]
    for found in stretches[:3]:
        yield f"pairs {found['first']} to {found['last']} of {found['file']} look misaligned."
    if len(stretches) > 3:
        yield f"{len(stretches) - 3} more stretches look misaligned; `check --json` lists them."
    for split in "dev", "test":
        if leaked := entry[f"{split}_leaked"]:
            yield (
                f"a leak: {leaked:,} of {entry[split]:,} {split} {unit} have a sentence that "
                "occurs in training."
            )
    for key, (limit, text) in _LIMITS.items():
        usual = key == "empty" and not direction.source  # between paragraphs
        if entry[key] > limit * entry["train"] and not usual:
            yield f"{entry[key]:,} of {entry['train']:,} {unit} {text}."
    for side in "source", "target":
        if (share := entry[side]["byte_fallback"]) > _MOST_BYTES:
            yield f"{share:.0%} of the {side} tokens are single bytes. Raise data.vocab.size."


def _leaks(parts: Sequence[CachedRows], held_out: Sequence[Bitext]) -> list[int]:
    """For each bitext, the lines with a sentence that is on either side of any training pair."""

    def count() -> list[int]:
        own = [
            [hashes([text or "\n" for text in side]) for side in zip(*b.lines(), strict=True)]
            for b in held_out
        ]
        wanted = np.unique(np.concatenate([side for sides in own for side in sides]))
        seen = np.zeros(len(wanted), bool)
        for part in parts:
            trained = part.hashes().ravel()
            for start in range(0, len(trained), _BLOCK):
                block = trained[start : start + _BLOCK]
                place = np.minimum(wanted.searchsorted(block), len(wanted) - 1)
                seen[place[wanted[place] == block]] = True
        return [int(seen[wanted.searchsorted(np.stack(sides))].any(0).sum()) for sides in own]

    key = [[part.digest for part in parts], [[f.digest for f in b.files] for b in held_out]]
    return cached_json("leaks", key, count) if held_out else []
