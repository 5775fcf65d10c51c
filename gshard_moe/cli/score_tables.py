"""The tables of `eval`, `compare` and `sweep`. It loads JAX, so commands import it late."""

import collections
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gshard_moe.cli.terminal import GrowingTable, print_table, print_tables, printable
from gshard_moe.errors import first_few
from gshard_moe.evaluation.compare import letters
from gshard_moe.evaluation.summary import (
    by_size,
    cells,
    common_means,
    gain_rows,
    overall,
    shown_means,
    shown_tiers,
)
from gshard_moe.report.tables import INTERVAL, Table

Scores = Mapping[str, Any]

_ABOUT_INTERVALS = (
    "Intervals are from a paired bootstrap over sentences. They leave out the luck of a seed."
)

_DOUBTS = {
    "unknown_language": "the identifier does not know the target language",
    "rejects_references": "the identifier takes many of the references for another language",
    "too_short": "the translations are too short to identify",
}
_MOSTLY_JUDGED, _OFTEN_WRONG = 0.8, 0.05


def follow(checkpoints: Iterable[Sequence[Scores]], as_json: bool) -> None:
    table, noted = GrowingTable(), set()
    for summaries in checkpoints:
        if as_json:
            print(*map(json.dumps, summaries), sep="\n", flush=True)
            continue
        table.print_rows(*_step_rows(summaries))
        noted |= set(_notes(summaries))
    for note in sorted(noted):
        print(note)


def show_steps(summaries: Sequence[Scores]) -> None:
    if not summaries:  # the trainer removed them all
        return
    columns, rows = _step_rows(summaries)
    print_table("Every checkpoint", columns, rows)
    for note in _notes(summaries):
        print(note)


def _step_rows(summaries: Sequence[Scores]) -> tuple[list[str], list[list[str]]]:
    """The columns, and a row of means for each summary."""
    rows = []
    for summary in summaries:
        row = {"set": summary["name"], "step": str(summary["step"])}
        if "perplexity" in summary:
            row |= _perplexities(summary)
        else:
            row |= cells(overall(summary))
            row |= {f"BLEU {k}": f"{v['bleu']:.2f}" for k, v in shown_means(summary).items()}
        rows.append(row)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return columns, [[row.get(column, "") for column in columns] for row in rows]


def _notes(summaries: Sequence[Scores]) -> list[str]:
    """The notes of the latest step alone, as they vary from one step to the next."""
    last = max(summary["step"] for summary in summaries)
    scored = [s for s in summaries if s["step"] == last and "directions" in s]
    notes = (
        note
        for s in scored
        for note in [*_signatures(s), *_blank_notes(s), *_language_notes(s, False)]
    )
    return list(dict.fromkeys(notes))


def _perplexities(scores: Scores) -> dict[str, str]:
    return {
        "tokens": f"{scores['tokens']:,}",
        "perplexity per token": f"{scores['perplexity']:.2f}",
        "bits per byte": f"{scores['bits_per_byte']:.3f}",
    }


def _show_perplexity(summary: Scores) -> None:
    rows = summary["languages"] | ({"all": summary} if len(summary["languages"]) > 1 else {})
    print_table(
        f"Step {summary['step']}, {summary['name']} set",
        ["language", *_perplexities(summary)],
        [[name, *_perplexities(row).values()] for name, row in rows.items()],
    )


def show_summary(summary: Scores) -> None:
    if "perplexity" in summary:
        return _show_perplexity(summary)
    directions = list(by_size(summary).items())
    rows = [
        {
            "direction": name,
            "tier": entry["tier"] or "unseen",
            "train pairs": f"{entry['train_pairs']:,}",
            "sentences": f"{entry['sentences']:,}",
            **cells(entry),
        }
        for name, entry in directions
    ]
    means = shown_means(summary) | {"all": overall(summary)}
    mean_rows = [{"direction": f"mean, {name}", **cells(own)} for name, own in means.items()]
    columns = [column for column in rows[0] if column != "tier" or shown_tiers(summary)]
    print_table(
        f"Step {summary['step']}, {summary['name']} set",
        columns,
        *([[row.get(c, "") for c in columns] for row in part] for part in (rows, mean_rows)),
        left=columns.index("train pairs"),
    )
    for note in [*_signatures(summary), *_blank_notes(summary), *_language_notes(summary)]:
        print(note)
    print(f"Translations are in {directions[0][1]['hypotheses'].rpartition('/')[0]}\n")
    columns = ["direction", "source", "hypothesis", "reference"]
    print_table("Samples", columns, [[s[c] for c in columns] for s in summary["samples"]], left=4)


def _signatures(summary: Scores) -> list[str]:
    users: dict[str, list[str]] = {}
    for name, entry in by_size(summary).items():
        users.setdefault(entry["signature"], []).append(name)
    lines = [
        f"BLEU {signature}" + (f" ({', '.join(names)})" if len(users) > 1 else "")
        for signature, names in users.items()
    ]
    if "spbleu_signature" in summary:
        lines.append(f"spBLEU {summary['spbleu_signature']}")
    return lines


def show_comparisons(comparisons: Sequence[Scores]) -> None:
    for letter, summary in zip(letters(), comparisons[0]["runs"], strict=False):
        workdir = summary["measured"]["checkpoint"]["workdir"]
        print(f"{letter} is {printable(workdir)}, step {summary['step']}")
    print()
    for comparison in comparisons:
        print_tables(comparison_tables(comparison).values())
        runs = comparison["runs"]
        notes = (note for summary in runs for note in _language_notes(summary, False))
        for note in [*_blank_notes(runs[0]), *dict.fromkeys(notes)]:
            print(note)
    print(_ABOUT_INTERVALS)


def comparison_tables(comparison: Scores) -> dict[str, Table]:
    runs = dict(zip(letters(), comparison["runs"], strict=False))
    _, *others = runs.values()

    def row(label: str, entries: Sequence[Scores]) -> list[str]:
        # From the gain, as a direction may be in one tier for A and in another for B.
        baseline = max(entries[0]["bleu"] - entries[0]["gain"], 0)
        scores = (x for own in entries for x in (f"{own['bleu']:.2f}", *_gain_cells(own)))
        return [label, f"{baseline:.2f}", *scores]

    def is_alike(label: str) -> bool:
        """Whether a mean is over the same directions in all runs."""
        members = [
            {name for name, x in run["directions"].items() if label in (x["tier"], x["group"])}
            for run in others
        ]
        return all(own == members[0] for own in members)

    means = {label: own for label, own in common_means(others).items() if is_alike(label)}
    sections = [
        [row(name, [run["directions"][name] for run in others]) for name in by_size(others[0])],
        [row(f"mean, {label}", entries) for label, entries in means.items()],
    ]
    columns = [x for letter in list(runs)[1:] for x in (letter, f"gain of {letter}", INTERVAL)]
    title = f"BLEU on the {comparison['name']} set"
    gains = Table(title, ["direction", "A", *columns], sections)
    return {"gains": gains, "means": _means("run", runs), "metrics": _gains("run", runs)}


def _means(heading: str, runs: Mapping[str, Scores]) -> Table:
    rows = [{heading: name, **cells(overall(run))} for name, run in runs.items()]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    filled = [[row.get(column, "") for column in columns] for row in rows]
    return Table("Means over all directions", columns, [filled])


def _gains(heading: str, runs: Mapping[str, Scores]) -> Table:
    columns = ["metric", heading, "mean", "gain", INTERVAL]
    return Table("Gains by metric", columns, [gain_rows(runs)], left=2)


def sweep_tables(summary: Scores) -> dict[str, Table]:
    runs, heading = summary["runs"], "setting" if summary["vary"] else "experts"
    names = [run["label"].removesuffix(" experts") for run in runs]

    def gains(title: str, groups: dict[str, list[Any]]) -> Table:
        blocks = [
            [
                [label, name, f"{scores['bleu']:.2f}", *_gain_cells(scores)]
                for name, scores in zip(names, group, strict=True)
            ]
            for label, group in groups.items()
        ]
        columns = ["directions", heading, "BLEU", "gain", INTERVAL]
        return Table(f"{title}, {summary['split']} set", columns, blocks, left=2)

    counts = "step", "parameters", "active_parameters", "tokens_per_second"
    rows = [
        [
            name,
            *(f"{run[key]:,.0f}" for key in counts),
            f"{run['train_seconds'] / 60:.1f}",
            f"{run['dev_loss']:.3f}" if run["dev_loss"] else "",
        ]
        for name, run in zip(names, runs, strict=True)
    ]
    columns = [heading, "step", "parameters", "active", "tokens/s", "minutes", "dev loss"]
    directions = {name: [run["directions"][name] for run in runs] for name in by_size(runs[0])}
    return {
        "runs": Table("Runs", columns, [rows]),
        "means": _means(heading, dict(zip(names, runs, strict=True))),
        "metrics": _gains(heading, dict(zip(names, runs, strict=True))),
        "directions": gains("By direction", directions),
        "gains": gains("Mean over directions", common_means(runs)),
    }


def show_sweep(summary: Scores) -> None:
    tables, runs = sweep_tables(summary), summary["runs"]
    print_tables(x for name, x in tables.items() if summary["vary"] or name != "directions")
    for note in _blank_notes(runs[0]):
        print(note)
    if summary["seeds"] > 1:
        print(
            f"Figures are means of {summary['seeds']} seeds. Intervals include the luck of a seed."
        )
    else:
        print(_ABOUT_INTERVALS)
    print(f"The gain of each language is drawn in {summary['plot']}")


def _gain_cells(scores: Scores) -> list[str]:
    if "gain" not in scores:  # the baseline
        return ["", ""]
    return [f"{scores['gain']:+.2f}", "{:+.2f} to {:+.2f}".format(*scores["interval"])]


def _blank_notes(summary: Scores) -> Iterator[str]:
    for name, entry in by_size(summary).items():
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


def _language_notes(summary: Scores, names_languages: bool = True) -> Iterator[str]:
    """Notes on where the share in the wrong language is missing or too low, and what it holds."""
    notes = collections.defaultdict(list)
    for name, entry in by_size(summary).items():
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
