"""Deciding which findings deserve a warning, and wording it."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gshard_moe.audit.language_id import is_known
from gshard_moe.config import Direction
from gshard_moe.data.batching.faults import main_scripts, right_scripts, script_name
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.source_report import EXAMPLES, SourceReport
from gshard_moe.data.languages import base_language, english_name, scripts
from gshard_moe.data.prepared.manifest import Entry
from gshard_moe.errors import first_few

# Above these shares of the pairs, a count becomes a warning.
_LIMITS = {
    "empty": (0.05, "have an empty side, and are skipped"),
    "too_long": (0.05, "are longer than data.row_length, and are skipped"),
    "duplicates": (0.2, "repeat an earlier one"),
    "copies": (0.1, "have the source as their target"),
    "wrong_script": (0.05, "are not in their language's script, as if the sides were swapped"),
    "markup": (0.01, "are only markup"),
    "entities": (0.001, "have HTML entities, which `gshard-moe clean` decodes"),
    "garbled": (0.001, "were decoded twice, as in Ã¤ for ä, which `gshard-moe clean` repairs"),
}
_HELD_OUT = {
    "blank": "have a blank reference",
    "entities": "have HTML entities",
    "garbled": "were decoded twice, as in Ã¤ for ä",
}
_MOST_BYTES = 0.2
_MOST_EPOCHS = 100
# A warning takes more lines than this share plus this number, so a small sample is enough.
_WRONG_LANGUAGE_SHARE, _WRONG_LANGUAGE_LINES = 0.05, 2


def of_direction(entry: Mapping[str, Any], translates: bool) -> Iterator[str]:
    for split in "dev", "test":
        if leaked := entry[f"{split}_leaked"]:
            first = entry["examples"][f"{split}_leaked"][0]
            yield (
                f"a leak: {leaked:,} of {entry[split]:,} {split} {_unit(translates)} have a "
                f"sentence that occurs in training. The first, at {_place(first)}, is also at "
                f"{_place(first['in_training'])}."
            )
        for kind, text in _HELD_OUT.items():
            if count := entry[f"{split}_{kind}"]:
                examples = entry["examples"][f"{split}_{kind}"]
                places = "; ".join(map(_place, examples)) + "; and more" * (count > len(examples))
                yield (
                    f"{count:,} of {entry[split]:,} {split} {_unit(translates)} {text}, and are "
                    f"scored as they stand. Mend or remove them: {places}."
                )
    yield from of_counts(entry, entry["examples"], translates)
    for side in "source", "target":
        if (share := entry[side]["byte_fallback"]) > _MOST_BYTES:
            yield f"{share:.0%} of the {side} tokens are single bytes. Raise data.vocab.size."
        if unknown := entry[side]["unknown"]:
            yield (
                f"{unknown:,} {side} tokens are unknown to the vocabulary, so their characters are "
                "lost. Use a vocabulary with byte fallback, such as the one that is trained when "
                "data.vocab names no model."
            )


def of_epochs(epochs: Mapping[str, float]) -> Iterator[str]:
    """`epochs` has each direction's."""
    ranked = sorted(epochs.items(), key=lambda item: -item[1])
    if many := [f"{name} ({n:,.0f} epochs)" for name, n in ranked if n > _MOST_EPOCHS]:
        lower = "" if len(many) == len(epochs) else "lower data.temperature, "
        yield (
            f"The run repeats {first_few(many, 4)} so often that the text may be learnt by heart. "
            f"Shorten the run, {lower}or add text."
        )


def of_counts(n: Mapping[str, int], examples: Mapping[str, Any], translates: bool) -> Iterator[str]:
    for key, (limit, text) in _LIMITS.items():
        is_usual = key == "empty" and not translates  # between paragraphs
        if n[key] > limit * n["train"] and not is_usual:
            first = _place(examples[key][0])
            yield f"{n[key]:,} of {n['train']:,} {_unit(translates)} {text}. The first: {first}."


def of_stretches(direction: Direction, misaligned: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for stretch in misaligned[:EXAMPLES]:
        start, end = stretch["start"], stretch["end"]
        other_file = f" of {start['file']}" * (start["file"] != end["file"])
        lines = f"lines {start['line']}{other_file} to {end['line']}"
        yield f"{direction}: {lines} of {end['file']} look misaligned."
    if more := len(misaligned[EXAMPLES:]):
        yield f"{direction}: {more} more stretches look misaligned; `check --json` has them."


def of_sample(
    bitext: Bitext,
    side: int,
    size: int,
    others: Sequence[tuple[int, str]],
    marks: Mapping[str, Sequence[int]],
) -> Iterator[str]:
    """`others` has the lines in another language, of the `size` that were identified."""
    file, language = bitext.files[side], bitext.direction[side]
    name = f"The '{language}' text of {file.name}"
    if marks:
        place = _place(file.place(min(indices[0] for indices in marks.values())))
        yield (
            f"{name} looks tokenised: it has {' and '.join(marks)}, as at {place}. Use the "
            "raw text, or its BLEU will compare with nobody else's."
        )
    if len(others) > _WRONG_LANGUAGE_LINES + _WRONG_LANGUAGE_SHARE * size:
        [(most, _)] = collections.Counter(language for _, language in others).most_common(1)
        first = _place(file.place(others[0][0]))
        is_partner = english_name(most) == english_name(bitext.direction[1 - side])
        yield (
            f"{name} is in the wrong language in {len(others):,} of {size:,} sampled lines, mostly "
            f"{english_name(most)}, as at {first}.{' Are the sides swapped?' * is_partner}"
        )


def of_scripts(bitext: Bitext) -> Iterator[str]:
    for side, right in enumerate(right_scripts(bitext)):
        file, language = bitext.files[side], bitext.direction[side]
        name = f"The '{language}' text of {file.name}"
        shares = {own: n for own, n in main_scripts(file, language).items() if own in right}
        if len(shares) > 1:
            parts = " and ".join(f"{n:.0%} {script_name(own)}" for own, n in shares.items())
            yield f"{name} is split between scripts: {parts}. `gshard-moe clean` keeps each."
        # Only a common language's usual script is certain enough to suspect the file.
        elif is_known(language) and (unusual := shares.keys() - set(scripts(language))):
            [script] = unusual
            yield (
                f"{name} is in the {script_name(script)} script, which is unusual for "
                f"{english_name(language)}. If it is the right file, call its language "
                f"{base_language(language)}-{script}."
            )


def of_source(report: SourceReport) -> Iterator[str]:
    if count := report.bad_row_count:
        first = report.first_bad_rows[0]
        yield (
            f"{report.name}: skipped {count:,} bad {'row' if count == 1 else 'rows'}. "
            f"The first, at {_place(first)}, {first['reason']}."
        )


def of_splits(found: Sequence[Entry]) -> Iterator[str]:
    trained = {own.direction for own in found if own.split == "train"}
    for split in "dev", "test":
        held_out = {own.direction for own in found if own.split == split}
        if held_out and (missing := trained - held_out):
            yield f"data.{split} has no text for {', '.join(sorted(map(str, missing)))}."


def _place(example: Mapping[str, Any]) -> str:
    return f"{example['file']}, line {example['line']}"


def _unit(translates: bool) -> str:
    return "pairs" if translates else "lines"
