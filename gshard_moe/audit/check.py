"""What is in a corpus and what looks wrong with it, by direction and by source."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from gshard_moe.audit import warnings
from gshard_moe.audit.diagnostics import Example, Findings, find_all
from gshard_moe.config import Config, DataConfig, Direction
from gshard_moe.config.run import require_config
from gshard_moe.data.batching.faults import Fault
from gshard_moe.data.batching.token_cache import EXAMPLES, CachedRows, cached_rows
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.discovery import held_out_corpus, training_corpus
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.corpus.source_report import SourceReport
from gshard_moe.data.tokenizers.growth import vocabulary_for
from gshard_moe.data.tokenizers.vocabulary import Vocabulary, build_vocabulary
from gshard_moe.runs.record import Record
from gshard_moe.runs.resolve import resolve
from gshard_moe.storage.paths import PathName

_TRAINING_COUNTS = ("train", *Fault.__members__, "wrong_language", "identified")
_HELD_OUT_FINDINGS = [
    f"{split}_{kind}"
    for kind in ("leaked", "blank", "entities", "garbled")
    for split in ("dev", "test")
]


def check(
    config: Config, vocabulary: Vocabulary | None = None, *, init_from: PathName | None = None
) -> dict[str, Any]:
    """Sizes, leaks, misalignment and other findings about the corpus, as `check --json` prints.

    Tokens are those of `vocabulary`, or else those that `train` would use with these arguments.
    """
    require_config(config)
    data = config.data
    corpus = training_corpus(data)
    held_out = {split: held_out_corpus(data, split, corpus.sizes) for split in ("dev", "test")}
    if init_from and not vocabulary:
        parent = Record.open(init_from)
        config = resolve(config, None, parent, dtype="float32")
        vocabulary, _ = vocabulary_for(config, parent.config, parent.vocabulary, corpus)
    vocabulary = vocabulary or build_vocabulary(data, corpus)
    rows = cached_rows(corpus, vocabulary, data.row_length)
    return audit(data, config.train.steps, corpus, rows, held_out)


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
    found = find_all(corpus, parts, held_out)
    by_direction: dict[Direction, list[Findings]] = collections.defaultdict(list)
    by_source: dict[int, list[Findings]] = collections.defaultdict(list)
    for own, share in zip(found, shares, strict=False):  # those of training come first
        own.counts.update(share=share)  # type: ignore[call-overload]
        by_direction[own.bitext.direction].append(own)
        by_source[own.bitext.source].append(own)
    pooled = {direction for direction, own in by_direction.items() if len(own) > 1}
    for own in found[len(parts) :]:
        by_direction.get(own.bitext.direction, []).append(own)

    directions = {str(d): _direction_entry(own, drawn) for d, own in by_direction.items()}
    sources = [_source_entry(report, by_source[i]) for i, report in enumerate(corpus.sources)]
    texts = [text for report in corpus.sources for text in warnings.of_source(report)]
    texts += [text for own in found for text in warnings.of_files(own)]
    for name, entry in directions.items():
        texts += [f"{name}: {text}" for text in warnings.of_direction(entry, corpus.translates)]
    # A direction's total can hide the faults of one of its sources.
    for own in found[: len(parts)]:
        texts += _count_warnings(own) if own.bitext.direction in pooled else []
    return {
        "directions": directions,
        "sources": sources,
        "notes": list(filter(None, (report.note() for report in corpus.sources))),
        "warnings": list(dict.fromkeys([*texts, *warnings.of_splits(found)])),
    }


def _direction_entry(found: Sequence[Findings], drawn: float) -> dict[str, Any]:
    n = _total(found)
    entry = {key: n[key] for key in (*_TRAINING_COUNTS, "dev", "test", *_HELD_OUT_FINDINGS)}
    entry |= {"share": n["share"], "epochs": drawn * n["share"] / max(n["pairs"], 1)}
    for side in "source", "target":
        tokens = n[f"{side}_tokens"]
        entry[side] = {
            "mean_tokens": tokens / max(n["train"] - n["empty"], 1),
            "tokens_per_character": tokens / max(n[f"{side}_characters"], 1),
            "byte_fallback": n[f"{side}_bytes"] / max(tokens, 1),
            "unknown": n[f"{side}_unknown"],
        }
    return entry | {"misaligned": _stretches(found), "examples": _examples(found)}


def _source_entry(report: SourceReport, found: Sequence[Findings]) -> dict[str, Any]:
    n, examples = _total(found), _examples(found)
    if report.bad_row_count:
        examples["bad_rows"] = list(itertools.islice(report.bad_rows(), EXAMPLES))
    texts = [*warnings.of_source(report)]
    texts += [text for own in found for text in (*warnings.of_files(own), *_count_warnings(own))]
    return {
        "name": report.name,
        "languages": report.languages,
        "left_out": report.left_out,
        **{key: n[key] for key in _TRAINING_COUNTS},
        "bad_rows": report.bad_row_count,
        "misaligned": _stretches(found),
        "examples": examples,
        "warnings": list(dict.fromkeys(texts)),
    }


def _count_warnings(found: Findings) -> list[str]:
    direction, origin = found.bitext.direction, found.bitext.origin
    texts = warnings.of_counts(found.counts, found.examples, bool(direction.source))
    return [f"{direction} in {origin}: {text}" for text in texts]


def _total(found: Sequence[Findings]) -> Mapping[str, Any]:
    return sum((own.counts for own in found), collections.Counter())


def _stretches(found: Sequence[Findings]) -> list[dict[str, Any]]:
    """The misaligned stretches. `first` and `last` count pairs; `start` and `end` are places."""
    return [
        {
            "file": own.bitext.origin,
            "first": first,
            "last": last,
            "start": own.bitext.files[0].place(first - 1),
            "end": own.bitext.files[0].place(last - 1),
        }
        for own in found
        for first, last in own.misaligned
    ]


def _examples(found: Sequence[Findings]) -> dict[str, list[Example]]:
    examples: dict[str, list[Example]] = {}
    for own in found:
        for kind, more in own.examples.items():
            examples[kind] = [*examples.get(kind, []), *more][:EXAMPLES]
    return examples
