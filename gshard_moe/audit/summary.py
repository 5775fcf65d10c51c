"""What is in a corpus and what looks wrong with it, by direction and by source."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gshard_moe.audit import warnings
from gshard_moe.audit.findings import Example
from gshard_moe.config import Direction, TrainConfig
from gshard_moe.config.run import steps_for
from gshard_moe.data.batching.faults import Fault
from gshard_moe.data.corpus.source_report import EXAMPLES, SourceReport
from gshard_moe.data.prepared.folder import Prepared
from gshard_moe.data.prepared.manifest import Entry

_TRAINING_COUNTS = ("train", *Fault.__members__, "wrong_language", "identified")
_HELD_OUT_FINDINGS = [
    f"{split}_{kind}"
    for kind in ("leaked", "blank", "entities", "garbled")
    for split in ("dev", "test")
]


def summarize(corpus: Prepared, train: TrainConfig) -> dict[str, Any]:
    """What `check --json` prints."""
    summary = audit(corpus, train)
    if not train.time:
        summary["warnings"] += repetition(corpus, _steps(corpus, train))
        return summary
    for entry in summary["directions"].values():
        entry["epochs"] = None
    summary["notes"].append(
        f"The epochs in {train.time} depend on the machine. `train` warns if they are too many."
    )
    return summary


def repetition(corpus: Prepared, steps: int) -> list[str]:
    """A warning, if a run of so many steps would learn a direction by heart."""
    drawn, pairs = _drawn_pairs(corpus, steps), collections.Counter[Direction]()
    for bitext in corpus:
        pairs[bitext.direction] += bitext.pairs
    epochs = {str(direction): drawn[direction] / max(n, 1) for direction, n in pairs.items()}
    return list(warnings.of_epochs(epochs))


def audit(corpus: Prepared, train: TrainConfig) -> dict[str, Any]:
    """The summary, without what has to wait for the length of the run."""
    by_direction: dict[Direction, list[Entry]] = collections.defaultdict(list)
    by_source: dict[int, list[Entry]] = collections.defaultdict(list)
    drawn = _drawn_pairs(corpus, _steps(corpus, train))
    for own in corpus:
        by_direction[own.direction].append(own)
        by_source[own.source].append(own)
    pooled = {direction for direction, own in by_direction.items() if len(own) > 1}
    for own in corpus.held_out:
        by_direction.get(own.direction, []).append(own)

    total, everything = sum(drawn.values()), [*corpus, *corpus.held_out]
    directions = {str(d): _direction_entry(own, drawn[d], total) for d, own in by_direction.items()}
    sources = [_source_entry(report, by_source[i]) for i, report in enumerate(corpus.sources)]
    texts = [text for report in corpus.sources for text in warnings.of_source(report)]
    texts += [text for own in everything for text in own.findings.warnings]
    for name, entry in directions.items():
        texts += [f"{name}: {text}" for text in warnings.of_direction(entry, corpus.translates)]
    # A direction's total can hide the faults of one of its sources.
    texts += [text for own in corpus if own.direction in pooled for text in _count_warnings(own)]
    texts += [
        f"{source} is not in the prepared folder, so it was not searched for leaks. Run "
        "`gshard-moe prepare` again to add it."
        for source in corpus.unaudited
    ]
    return {
        "directions": directions,
        "sources": sources,
        "notes": list(filter(None, (report.note() for report in corpus.sources))),
        "warnings": list(dict.fromkeys([*texts, *warnings.of_splits(everything)])),
    }


def _steps(corpus: Prepared, train: TrainConfig) -> int:
    """One epoch stands in for a budget of time."""
    if train.budget == "steps":
        return train.steps
    rows = sum(bitext.rows for bitext in corpus)
    return max(steps_for(train.epochs or 1, rows / corpus.config.batch_rows), 1)


def _drawn_pairs(corpus: Prepared, steps: int) -> dict[Direction, float]:
    """How many pairs of each direction a run draws."""
    firsts, pairs = corpus.phases(steps), [bitext.pairs for bitext in corpus]
    drawn_D = np.zeros(len(pairs))
    for first, length in zip(firsts, np.diff([*firsts, steps + 1]), strict=True):
        rows = length * corpus.config.batch_rows
        drawn_D += np.array(corpus.shares(pairs, first)) * rows / sum(corpus.row_weights(first))
    drawn: dict[Direction, float] = collections.defaultdict(float)
    for bitext, count in zip(corpus, drawn_D.tolist(), strict=True):
        drawn[bitext.direction] += count
    return drawn


def _direction_entry(found: Sequence[Entry], drawn: float, total: float) -> dict[str, Any]:
    n = _total(found)
    entry = {key: n[key] for key in (*_TRAINING_COUNTS, "dev", "test", *_HELD_OUT_FINDINGS)}
    entry |= {"share": drawn / total, "epochs": drawn / max(n["pairs"], 1)}
    for side in "source", "target":
        tokens = n[f"{side}_tokens"]
        entry[side] = {
            "mean_tokens": tokens / max(n["train"] - n["empty"], 1),
            "tokens_per_character": tokens / max(n[f"{side}_characters"], 1),
            "byte_fallback": n[f"{side}_bytes"] / max(tokens, 1),
            "unknown": n[f"{side}_unknown"],
        }
    return entry | {"misaligned": _stretches(found), "examples": _examples(found)}


def _source_entry(report: SourceReport, found: Sequence[Entry]) -> dict[str, Any]:
    n, examples = _total(found), _examples(found)
    if report.bad_row_count:
        examples["bad_rows"] = report.first_bad_rows
    texts = [*warnings.of_source(report)]
    texts += [text for own in found for text in (*own.findings.warnings, *_count_warnings(own))]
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


def _count_warnings(own: Entry) -> list[str]:
    texts = warnings.of_counts(
        own.findings.counts, own.findings.examples, bool(own.direction.source)
    )
    return [f"{own.direction} in {own.origin}: {text}" for text in texts]


def _total(found: Sequence[Entry]) -> Mapping[str, Any]:
    return sum((own.findings.counts for own in found), collections.Counter())


def _stretches(found: Sequence[Entry]) -> list[dict[str, Any]]:
    """The misaligned stretches. `first` and `last` count pairs; `start` and `end` are places."""
    return [stretch for own in found for stretch in own.findings.misaligned]


def _examples(found: Sequence[Entry]) -> dict[str, list[Example]]:
    examples: dict[str, list[Example]] = {}
    for own in found:
        for kind, more in own.findings.examples.items():
            examples[kind] = [*examples.get(kind, []), *more][:EXAMPLES]
    return examples
