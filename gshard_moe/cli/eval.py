"""Score checkpoints with BLEU, chrF and chrF++, or a language model with perplexity.

Examples:
  gshard-moe eval --workdir=runs/multi30k --step=best
  gshard-moe eval --workdir=runs/multi30k --set data.test='other/news.{lang}' --json
  gshard-moe eval --workdir=runs/multi30k --split=dev --watch
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax
from gshard_moe.cli.score_tables import (
    blank_notes,
    by_size,
    define_scoring,
    figures,
    language_notes,
    overall,
)
from gshard_moe.cli.terminal import GrowingTable, print_table
from gshard_moe.errors import UserError

Summary = dict[str, Any]


def define(values: flags.Flags) -> None:
    flags.define_decoding(values)
    flags.text(values, "step", "latest, best, all or a number.", "latest")
    flags.switch(values, "watch", "Score each checkpoint as it is saved, until training finishes.")
    define_scoring(values)


def run(values: flags.Flags) -> None:
    workdir = flags.required(values, "workdir")
    if values.watch and values["step"].present and values.step != "all":
        raise UserError("--watch scores every checkpoint. Leave out --step.")
    options = {
        "mesh": values.mesh,
        "overrides": flags.overrides(values),
        "spbleu_model": values.spbleu_model,
    }
    with running_jax(values):
        if values.watch:
            from gshard_moe.evaluation.watching import watch

            return _follow(watch(workdir, values.split, **options), values.json)
        found = gshard_moe.evaluate(workdir, values.split, values.step, **options)
        if values.json:
            return print(json.dumps(found, indent=2))
        if values.step == "all":
            return _show_steps(found)
        for summary in found if isinstance(found, list) else [found]:
            show = _show_perplexity if "perplexity" in summary else _show
            show(summary)


def _follow(checkpoints: Iterable[Sequence[Summary]], as_json: bool) -> None:
    table, noted = GrowingTable(), set()
    for summaries in checkpoints:
        if as_json:
            print(*map(json.dumps, summaries), sep="\n", flush=True)
            continue
        table.print_rows(*_step_rows(summaries))
        noted |= set(_notes(summaries))
    for note in sorted(noted):
        print(note)


def _show_steps(summaries: Sequence[Summary]) -> None:
    if not summaries:  # the trainer removed them all
        return
    columns, rows = _step_rows(summaries)
    print_table("Every checkpoint", columns, rows)
    for note in _notes(summaries):
        print(note)


def _step_rows(summaries: Sequence[Summary]) -> tuple[list[str], list[list[str]]]:
    """The columns, and a row of means for each summary."""
    from gshard_moe.evaluation.groups import telling_means

    rows = []
    for summary in summaries:
        row = {"set": summary["name"], "step": str(summary["step"])}
        if "perplexity" in summary:
            row |= _perplexities(summary)
        else:
            row |= figures(overall(summary))
            row |= {f"BLEU {k}": f"{v['bleu']:.2f}" for k, v in telling_means(summary).items()}
        rows.append(row)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return columns, [[row.get(column, "") for column in columns] for row in rows]


def _notes(summaries: Sequence[Summary]) -> list[str]:
    """Of the latest step alone, as they would vary from one to the next."""
    last = max(summary["step"] for summary in summaries)
    scored = [s for s in summaries if s["step"] == last and "directions" in s]
    notes = (
        note
        for s in scored
        for note in [*_signatures(s), *blank_notes(s), *language_notes(s, False)]
    )
    return list(dict.fromkeys(notes))


def _perplexities(scores: Summary) -> dict[str, str]:
    return {
        "tokens": f"{scores['tokens']:,}",
        "perplexity per token": f"{scores['perplexity']:.2f}",
        "bits per byte": f"{scores['bits_per_byte']:.3f}",
    }


def _show_perplexity(summary: Summary) -> None:
    rows = summary["languages"] | ({"all": summary} if len(summary["languages"]) > 1 else {})
    print_table(
        f"Step {summary['step']}, {summary['name']} set",
        ["language", *_perplexities(summary)],
        [[name, *_perplexities(row).values()] for name, row in rows.items()],
    )


def _show(summary: Summary) -> None:
    from gshard_moe.evaluation.groups import telling_means, telling_tiers

    directions = by_size(summary)
    rows = [
        {
            "direction": name,
            "tier": entry["tier"] or "unseen",
            "train pairs": f"{entry['train_pairs']:,}",
            "sentences": f"{entry['sentences']:,}",
            **figures(entry),
        }
        for name, entry in directions
    ]
    means = telling_means(summary) | {"all": overall(summary)}
    mean_rows = [{"direction": f"mean, {name}", **figures(own)} for name, own in means.items()]
    columns = [column for column in rows[0] if column != "tier" or telling_tiers(summary)]
    print_table(
        f"Step {summary['step']}, {summary['name']} set",
        columns,
        *([[row.get(c, "") for c in columns] for row in part] for part in (rows, mean_rows)),
        left=columns.index("train pairs"),
    )
    for note in [*_signatures(summary), *blank_notes(summary), *language_notes(summary)]:
        print(note)
    print(f"Translations are in {directions[0][1]['hypotheses'].rpartition('/')[0]}\n")
    columns = ["direction", "source", "hypothesis", "reference"]
    print_table("Samples", columns, [[s[c] for c in columns] for s in summary["samples"]], left=4)


def _signatures(summary: Summary) -> list[str]:
    users: dict[str, list[str]] = {}
    for name, entry in by_size(summary):
        users.setdefault(entry["signature"], []).append(name)
    lines = [
        f"BLEU {signature}" + (f" ({', '.join(names)})" if len(users) > 1 else "")
        for signature, names in users.items()
    ]
    if "spbleu_signature" in summary:
        lines.append(f"spBLEU {summary['spbleu_signature']}")
    return lines
