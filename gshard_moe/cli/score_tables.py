"""What the tables of `eval`, `compare` and `sweep` have in common."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from gshard_moe.cli import flags
from gshard_moe.cli.terminal import printable
from gshard_moe.errors import first_few

Scores = Mapping[str, Any]

ABOUT_INTERVALS = (
    "Intervals are from a paired bootstrap over sentences. They leave out the luck of a seed."
)

_METRICS = {"bleu": "BLEU", "chrf": "chrF", "chrfpp": "chrF++", "spbleu": "spBLEU"}
_DOUBTS = {
    "unknown_language": "the identifier does not know the target language",
    "rejects_references": "the identifier takes many of the references for another language",
    "too_short": "the translations are too short to identify",
}
_MOSTLY_JUDGED, _OFTEN_WRONG = 0.8, 0.05


def define_scoring(values: flags.Flags) -> None:
    flags.define_split(values)
    flags.text(values, "spbleu_model", "A SentencePiece model, with which to give spBLEU too.")
    flags.switch(values, "json", "Print JSON in place of tables.")


def overall(summary: Scores) -> dict[str, Any]:
    """The means over all directions, under the keys that one direction has."""
    means = {key: value for key, value in summary.items() if key.startswith("mean_")}
    return {key.removeprefix("mean_"): value for key, value in means.items()}


def by_size(summary: Scores) -> list[tuple[str, Any]]:
    return sorted(summary["directions"].items(), key=lambda item: -item[1]["train_pairs"])


def figures(scores: Scores) -> dict[str, str]:
    """The cells of a direction or a mean, by their columns."""
    cells = {column: f"{scores[key]:.2f}" for key, column in _METRICS.items() if key in scores}
    share = scores["wrong_language"]
    return cells | {"wrong language": "?" if share is None else f"{share:.1%}"}


def gain_cells(scores: Scores) -> list[str]:
    if "gain" not in scores:  # the baseline
        return ["", ""]
    return [f"{scores['gain']:+.2f}", "{:+.2f} to {:+.2f}".format(*scores["interval"])]


def blank_notes(summary: Scores) -> Iterator[str]:
    for name, entry in by_size(summary):
        blank = entry["blank_references"]
        lines = collections.defaultdict(list)
        for place in blank["places"]:
            lines[place["file"]].append(place["line"])
        if lines:
            places = "; ".join(
                f"{printable(file)}, line{'s' * (len(own) > 1)} {first_few(own)}"
                for file, own in lines.items()
            )
            yield (
                f"{name} has a blank reference for {blank['count']:,} of {entry['sentences']:,} "
                f"sentences: {places}. They are scored, so any output for them lowers BLEU."
            )


def language_notes(summary: Scores, names_languages: bool = True) -> Iterator[str]:
    """Where the share in the wrong language is missing or too low, and what it is made of."""
    notes = collections.defaultdict(list)
    for name, entry in by_size(summary):
        check = entry["language_id"]
        if check["doubt"]:
            notes[f"The wrong language is not counted where {_DOUBTS[check['doubt']]}"].append(name)
            continue
        if check["judged"] < _MOSTLY_JUDGED:
            notes["More may be in the wrong language where many lines are too short"].append(name)
        if names_languages and check["found"] and entry["wrong_language"] > _OFTEN_WRONG:
            notes[f"The wrong language is mostly '{next(iter(check['found']))}'"].append(name)
    for note, names in notes.items():
        yield f"{note}: {first_few(names)}."
